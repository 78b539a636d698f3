"""The probabilities and thresholds with which `cosodrt.training.pseudo_labels` draws groups and labels scenes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The two thresholds of a test. Between them the answer is uncertain, so the pixels concerned carry no loss."""

    yes: float
    """The answer is yes above this value."""
    no: float
    """The answer is no below this value."""


@dataclass(frozen=True, kw_only=True)
class PseudoLabelSettings:
    """The defaults are those with which the bundled head was trained."""

    # These settings decide which group a scene is put in.
    distractor_probability: float = 0.16
    """The probability that a scene is put in a group of other objects, where its map should be empty."""
    class_group_probability: float = 0.6
    """The probability that a group is drawn from one class, rather than from objects that look alike."""
    background_class_weight: float = 2
    """When the group's class is drawn, a token weighs this much outside the masks, and 1 more inside them."""
    group_attempts: int = 2
    """The most groups that are drawn to find one that the scene's object follows, or as a distractor does not."""
    max_axis_tilt: float = 0.5
    """The largest weight with which the scene's other objects, or its background, are added to the group's axis."""

    # These settings decide what has a class.
    class_share: float = 0.5
    """A token or an object belongs to a class that has more than this share of it."""
    group_class_share: float = 0.4
    """A group has a class only if that class has more than this share of its axis."""
    group_class_lead: float = 2.5
    """That share must also be more than this many times the share of the next class."""

    # These settings decide which objects are targets.
    cosine: Thresholds = Thresholds(yes=0.34, no=0.27)
    """An object follows the group if its embedding has a high cosine with the axis."""
    relative_cosine: Thresholds = Thresholds(yes=0.9, no=0.78)
    """A target must also be among the best objects of its scene. This tests its cosine as a share of the highest."""
    same_class_relative_cosine: Thresholds = Thresholds(yes=0.75, no=0.55)
    """This replaces `relative_cosine` for an object, or a token outside the masks, that has the group's class."""
    misclassified_cosine: float = 0.75
    """An object of another class carries no loss above this cosine, because the classifier is probably wrong."""

    # These settings remove parts from a target's mask, and add objects that no mask covers.
    mixed_object_share: float = 0.15
    """If other classes have more than this share of a target, its mask may include a second object, such as a rider."""
    other_class_margin: Thresholds = Thresholds(yes=0.4, no=-0.1)
    """A token of such a target is background if the share of other classes exceeds that of the group's by this much."""
    other_cluster_margin: Thresholds = Thresholds(yes=0.3, no=0.22)
    """In a target without the group's class, a token is background if its cosine with some cluster of training objects
    exceeds its cosine with the axis by this much."""
    unmasked_class_share: Thresholds = Thresholds(yes=0.55, no=0.3)
    """A token outside the masks is a target if the group's class has this share of it."""

    # These settings corrupt the classes that the head sees, so that it learns not to trust them fully.
    class_noise_probability: float = 0.25
    """The probability that the class probabilities of a scene are corrupted."""
    class_noise_range: tuple[float, float] = (0.45, 0.8)
    """The smallest and the largest share of each class's probability that is then moved to another class."""

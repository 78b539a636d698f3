"""Training of every model from images and masks. Start reading at `cosodrt.training.session.train`.

The package uses these terms:

- A *pair* is the file of an image and the file of its mask.
- A *sample* is a pair that has been read into one H×W×4 uint8 array, with RGB followed by the mask.
- A *view* is a random augmentation of a sample. Its number and the run's seed determine it.
- A *scene* is a view that is composed of several samples, and has a mask for each of them.
- A *token* is one cell of the backbone's feature map, and a *descriptor* is the head's feature vector for a token.
- A group's *axis* is the first principal component of its descriptors, which points at the common object.
- A *distractor* is an image that lacks the common object of its group. Its map should be empty.
- A *pseudo-label* is the map that a scene should get in a randomly drawn group. Rules derive it from the masks.
"""

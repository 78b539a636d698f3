import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.verification.checks import Check
from cosodrt.verification.findings import Findings

FEATURES, MAP = Check("features", "descriptors", "relative", 0.5), Check("final map", "map", "mean", 0.5)
errors = st.floats(0, 1)


@given(st.lists(st.tuples(errors, errors), min_size=1, max_size=60))
def test_few_pictures_are_kept_and_the_culprit_comes_first(pairs):
    findings = Findings({}, "")
    for index, (features, final) in enumerate(pairs):
        findings.add(MAP, final, str(index))
        findings.add(FEATURES, features, str(index))
        findings.offer(str(index), final, lambda index=index: index)
    features, final = np.transpose(pairs)
    culprit = features.argmax() if features.max() > 0.5 else final.argmax()
    assert next(iter(findings.cases.items())) == (str(culprit), culprit)
    assert len(findings.cases) <= 8 and str(final.argmax()) in findings.cases
    assert findings.as_json()["passed"] == (np.max(pairs) <= 0.5)

"""Each family of transformers works, or is refused in true words, as docs/language-models.md says."""

import pytest

import rnncheck
from tests.lm.families import FAMILIES, small, tokens

REFUSED = {
    "rwkv": "keeps that elsewhere",
    "recurrent_gemma": "keeps that elsewhere",
    "zaya": "is not carried from step to step",
    "lfm2": "has no recurrent layer",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_measured_or_refused(family):
    model, options = small(family), {"prompt_tokens": 9, "state_dtypes": "fp32,int8", "max_kl": 1}
    if family in REFUSED:
        with pytest.raises(rnncheck.InputError, match=REFUSED[family]):
            rnncheck.compare_lm(model, tokens(1, 12), **options)
        return
    report = rnncheck.compare_lm(model, tokens(1, 12), **options)
    (wide, narrow), (workload,) = report.rows, report.workloads
    assert narrow.logit_kl > 0 and workload.floor_kl > 0 and None not in narrow.layer_kl.values()
    assert report.gate.status == "pass" and not workload.notes
    keys = {"kimi_linear": 8, "bailing_hybrid": 8, "glm5_next_text": 8, "minimax": 8, "xlstm": 32}.get(
        family, 6
    )
    assert narrow.state_bytes == wide.state_bytes / 4 + wide.state_bytes / keys  # One scale for all the keys.

"""The doctor finds no mistake in the script of any causal language model in transformers."""

import pytest
import torch

import architectures
import suregrad
from mistakes.scoring import SCRIPT_KINDS

# These take labels that are shifted already, as the decoders of encoder-decoders do.
UNSHIFTED = "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart"
UNSHIFTED = {*UNSHIFTED.split(), "trocr", "whisper", "prophetnet"}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", architectures.KINDS)
def test_a_padded_batch_raises_no_alarm(kind):
    if (model := architectures.build(kind)) is None:
        pytest.skip("no small model of this architecture runs")
    tokens, mask = torch.randint(5, 100, (3, 12)), torch.ones(3, 12, dtype=torch.int64)
    tokens[1, 8:], mask[1, 9:] = 1, 0  # the end token, and padding with the same id
    labels = tokens.masked_fill(mask == 0, -100)
    if kind in UNSHIFTED:
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)

    def step():
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    report = suregrad.diagnose(model.train(), step, steps=1)
    assert not SCRIPT_KINDS & {finding.kind for finding in report.findings}, str(report)
    assert not [line for line in report.unchecked if "itself failed" in line], str(report)

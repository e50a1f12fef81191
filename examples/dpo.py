"""Direct preference optimisation with `suregrad.token_stats`, on a toy model and made-up pairs.

Neither the policy's logits nor the reference model's are ever built. The same call gives the
entropy, for a bonus that keeps the policy from collapsing. Run: python examples/dpo.py
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import suregrad

VOCAB, HIDDEN, PAIRS, PROMPT, ANSWER = 8000, 64, 16, 6, 10
BETA, ENTROPY_BONUS = 0.1, 0.01


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, HIDDEN)
        self.body = nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> suregrad.TokenStats:
        hidden, _ = self.body(self.embedding(tokens))
        return suregrad.token_stats(hidden, self.head.weight, labels, shift=1)


def dpo_loss(logprobs: Tensor, reference_logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and each pair's margin. Rows hold the chosen answers, then the rejected ones."""
    chosen, rejected = (logprobs - reference_logprobs).sum(-1).chunk(2)
    margins = BETA * (chosen - rejected)
    return -F.logsigmoid(margins).mean(), margins.detach()


def main(steps: int = 20) -> list[float]:
    torch.manual_seed(0)
    policy = LanguageModel()
    reference = copy.deepcopy(policy).requires_grad_(False)
    prompts = torch.randint(VOCAB, (PAIRS, PROMPT)).repeat(2, 1)
    tokens = torch.cat([prompts, torch.randint(VOCAB, (2 * PAIRS, ANSWER))], dim=1)
    labels = tokens.clone()
    labels[:, :PROMPT] = -100  # ignored positions come back as 0, so plain sums are right

    reference_logprobs = reference(tokens, labels).logprob
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    losses = []
    for step in range(1, steps + 1):
        stats = policy(tokens, labels)
        loss, margins = dpo_loss(stats.logprob, reference_logprobs)
        entropy = stats.entropy.sum() / (2 * PAIRS * ANSWER)
        optimizer.zero_grad()
        (loss - ENTROPY_BONUS * entropy).backward()
        optimizer.step()
        losses.append(loss.item())
        summary = f"margin {margins.mean():.2f}  entropy {entropy.item():.2f}"
        print(f"step {step:2}  loss {losses[-1]:.4f}  {summary}")
    return losses


if __name__ == "__main__":
    main()

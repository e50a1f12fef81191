"""Sound objectives that mix samples, stop gradients or train two networks on purpose."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from mistakes import data
from mistakes.catalogue import Program, adamw, descend, healthy
from mistakes.data import FEATURES
from mistakes.networks import GPT, WIDTH, mlp, sequence_logprobs

LATENT = 8


def frozen_copy(model):
    return copy.deepcopy(model).requires_grad_(False).eval()


@torch.no_grad()
def move_towards(follower, leader, share):
    for old, new in zip(follower.parameters(), leader.parameters(), strict=True):
        old.lerp_(new, share)


def augmented(features):
    return features + 0.3 * torch.randn_like(features)


@healthy()
def contrastive_loss():
    """InfoNCE: each sample is scored against all the others of its batch."""
    model = mlp(outputs=LATENT)

    def loss(number):
        features, _ = data.table(number)
        first, second = (F.normalize(model(augmented(features)), dim=1) for _ in range(2))
        logits, pairs = first @ second.T / 0.2, torch.arange(len(features))
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2

    return Program(model, loss)


@healthy()
def gan():
    """The generator's backward leaves gradients in the discriminator, which are thrown away."""
    generator, discriminator = mlp(LATENT, FEATURES), mlp(outputs=1).append(nn.Sigmoid())
    optimizers, criterion = [adamw(discriminator), adamw(generator)], nn.BCELoss()

    def step(number):
        real, _ = data.table(number)
        fake, ones = generator(torch.randn(len(real), LATENT)), torch.ones(len(real), 1)
        discriminator.zero_grad()
        criterion(discriminator(real), ones).backward()
        criterion(discriminator(fake.detach()), 1 - ones).backward()
        optimizers[0].step()
        generator.zero_grad()
        criterion(discriminator(fake), ones).backward()
        optimizers[1].step()

    model = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    return Program(model, step=step, optimizers=optimizers)


@healthy()
def wgan_with_gradient_penalty():
    """The critic takes two steps to the generator's one, and its loss holds a gradient."""
    generator = mlp(LATENT, FEATURES)
    critic = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, 1))
    optimizers = [adamw(critic), adamw(generator)]

    def step(number):
        for turn in range(2):
            real, _ = data.table(2 * number + turn)
            fake = generator(torch.randn(len(real), LATENT)).detach()
            mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
            descend(critic(fake).mean() - critic(real).mean() + 10 * penalty, optimizers[0])
        descend(-critic(generator(torch.randn(16, LATENT))).mean(), optimizers[1])

    model = nn.ModuleDict({"generator": generator, "critic": critic})
    return Program(model, step=step, optimizers=optimizers)


@healthy()
def vq_vae():
    """A straight-through estimator, with stop-gradients in the codebook and commitment losses."""
    encoder, decoder = mlp(outputs=LATENT), mlp(LATENT, FEATURES)
    codebook = nn.Embedding(16, LATENT)
    nn.init.uniform_(codebook.weight, -0.3, 0.3)

    def loss(number):
        features, _ = data.table(number)
        latent = encoder(features)
        code = codebook(torch.cdist(latent, codebook.weight).argmin(1))
        rebuilt = decoder(latent + (code - latent).detach())
        quantization = F.mse_loss(code, latent.detach()) + 0.25 * F.mse_loss(latent, code.detach())
        return F.mse_loss(rebuilt, features) + quantization

    model = nn.ModuleDict({"encoder": encoder, "codebook": codebook, "decoder": decoder})
    return Program(model, loss)


@healthy()
def ema_teacher():
    """Mean teacher: a squared error between probabilities, the teacher's under dropout too."""
    student = mlp(dropout=0.1)
    teacher, optimizer = frozen_copy(student).train(), adamw(student)

    def step(number):
        features, classes = data.table(number)
        logits = student(augmented(features))
        with torch.no_grad():
            target = teacher(augmented(features)).softmax(-1)
        consistency = F.mse_loss(logits.softmax(-1), target)
        descend(F.cross_entropy(logits[:4], classes[:4]) + 10 * consistency, optimizer)
        move_towards(teacher, student, 0.01)

    model = nn.ModuleDict({"student": student, "teacher": teacher})
    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def simsiam():
    """Each view predicts the other's detached features, from the same weights."""
    encoder, predictor = mlp(outputs=LATENT), mlp(LATENT, LATENT)

    def loss(number):
        features, _ = data.table(number)
        first, second = encoder(augmented(features)), encoder(augmented(features))
        forth = F.cosine_similarity(predictor(first), second.detach())
        back = F.cosine_similarity(predictor(second), first.detach())
        return -(forth + back).mean() / 2

    return Program(nn.ModuleDict({"encoder": encoder, "predictor": predictor}), loss)


def clipped_objective(ratio, advantage):
    return torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


@healthy()
def ppo():
    """A rollout under no_grad, and then three optimizer steps on that same rollout."""
    actor, critic = mlp(), mlp(outputs=1)
    model = nn.ModuleDict({"actor": actor, "critic": critic})
    optimizer = adamw(model)

    def step(number):
        states, best = data.table(number, batch=32)
        with torch.no_grad():
            policy = torch.distributions.Categorical(logits=actor(states))
            actions = policy.sample()
            old, returns = policy.log_prob(actions), (actions == best).float()
            advantage = returns - critic(states).squeeze(1)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(3):
            policy = torch.distributions.Categorical(logits=actor(states))
            gain = clipped_objective((policy.log_prob(actions) - old).exp(), advantage)
            value_loss = F.mse_loss(critic(states).squeeze(1), returns)
            optimizer.zero_grad()
            (0.5 * value_loss - gain - 0.01 * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def grpo():
    """The ratio is exp(logp - logp.detach()), so the loss is near 0 but its gradient is not."""
    model = GPT()
    reference, prompt, group = frozen_copy(model), 4, 4

    def loss(number):
        ids = data.tokens(number, batch=2, length=prompt).repeat_interleave(group, 0)
        with torch.no_grad():
            for _ in range(4):
                ids = torch.cat([ids, torch.multinomial(model(ids)[:, -1].softmax(-1), 1)], 1)
            anchor = sequence_logprobs(reference, ids)[:, prompt - 1 :]
        reward = ids[:, prompt:].float().mean(1).view(-1, group)
        advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
        logprobs = sequence_logprobs(model, ids)[:, prompt - 1 :]
        divergence = (anchor - logprobs).exp() - (anchor - logprobs) - 1
        gain = clipped_objective((logprobs - logprobs.detach()).exp(), advantage.view(-1, 1))
        return 0.04 * divergence.mean() - gain

    return Program(model, loss)


@healthy()
def dpo():
    """Chosen and rejected answers to the same prompts share a batch, and meet in the loss."""
    model = GPT()
    reference, prompt = frozen_copy(model), 6

    def loss(number):
        ids = data.tokens(number, batch=6)
        ids[3:, :prompt] = ids[:3, :prompt]
        with torch.no_grad():
            anchor = sequence_logprobs(reference, ids)
        chosen, rejected = (sequence_logprobs(model, ids) - anchor)[:, prompt - 1 :].sum(1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return Program(model, loss)


@healthy()
def double_dqn():
    """The target comes from a target network, and from the trained one under no_grad."""
    model = mlp()
    target_network, optimizer = frozen_copy(model), adamw(model)

    def step(number):
        states, actions = data.table(number)
        following, rewards = data.regression(number + 500)
        with torch.no_grad():
            best = model(following).argmax(1, keepdim=True)
            target = rewards + 0.99 * target_network(following).gather(1, best).squeeze(1)
        chosen = model(states).gather(1, actions[:, None]).squeeze(1)
        descend(F.smooth_l1_loss(chosen, target), optimizer)
        move_towards(target_network, model, 0.005)

    return Program(model, step=step, optimizers=[optimizer])


@healthy()
def diffusion():
    """Each step draws noise and times from 0 to 999, which enter the model as they are."""

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)
            self.time, self.norm = nn.Linear(16, 8), nn.GroupNorm(2, 8)

        def forward(self, x, time):
            angles = time[:, None].float() * 10000 ** (-torch.arange(8) / 8)
            shift = self.time(torch.cat([angles.sin(), angles.cos()], 1))
            return self.up(F.silu(self.norm(self.down(x) + shift[:, :, None, None])))

    model, kept = Denoiser(), (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)

    def loss(number):
        clean, _ = data.images(number)
        time, noise = torch.randint(1000, (len(clean),)), torch.randn_like(clean)
        signal = kept[time].view(-1, 1, 1, 1)
        return F.mse_loss(model(signal.sqrt() * clean + (1 - signal).sqrt() * noise, time), noise)

    return Program(model, loss)


@healthy()
def pairwise_ranking():
    """[N, 1] meets [1, N] on purpose, and the last bias cancels."""
    model = mlp(outputs=1)

    def loss(number):
        features, relevance = data.regression(number)
        scores = model(features)
        return F.softplus(scores.T - scores)[relevance[:, None] > relevance].mean()

    return Program(model, loss)


@healthy()
def distillation():
    """A teacher with dropout stays in eval mode, and its probabilities are the targets."""
    student, teacher = mlp(), frozen_copy(mlp(dropout=0.2))

    def loss(number):
        features, classes = data.table(number)
        logits, soft = student(features), (teacher(features) / 2).softmax(-1)
        divergence = F.kl_div((logits / 2).log_softmax(-1), soft, reduction="batchmean")
        return 4 * divergence + F.cross_entropy(logits, classes)

    return Program(nn.ModuleDict({"student": student, "teacher": teacher}), loss)


@healthy()
def focal_loss():
    """A sigmoid of the logits stands beside the loss with logits, as its weight."""
    model = mlp()

    def loss(number):
        features, _ = data.table(number)
        logits, targets = model(features), (features[:, : data.CLASSES] > 1).float()
        each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        right = torch.where(targets == 1, logits.sigmoid(), 1 - logits.sigmoid())
        return (each * (1 - right) ** 2).mean()

    return Program(model, loss)

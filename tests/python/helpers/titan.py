"""torchtitan's Llama, set up and stepped as its trainer does, beside one process in float64.

The model, its sharding plan, its masks and its collectives are torchtitan's. Only the innermost
attention kernel is replaced, because FlexAttention has no backward on a CPU.
"""

import dataclasses

import torch
from torch import distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn import functional as F
from torch.nn.attention import flex_attention
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config.configs import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform.context_parallel import ContextParallelTransform
from torchtitan.distributed import ParallelismContext, parallelism_context
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common.attention import attention, cp_attention
from torchtitan.models.llama3 import flavors

from sharded import whole
from support import assert_close
from suregrad.integrations.torchtitan import ChunkedLoss

VOCAB, WIDTH, HEADS, TOKENS, MICRO_BATCHES = 2048, 32, 4, 20, 2
POSITIONS = torch.cat([torch.arange(13), torch.arange(TOKENS - 13)])  # two packed documents


def _dense_attention(q, k, v, *, block_mask, scale, enable_gqa, **unused):
    mask = flex_attention.create_mask(block_mask.mask_mod, 1, 1, q.shape[2], k.shape[2], "cpu")
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


attention.FlexInnerAttention._compiled_flex_attn = _dense_attention
attention._compiled_create_block_mask = flex_attention.create_block_mask
parallelism_context.device_type = "cpu"  # it assumes a GPU


class OtherLoss(CrossEntropyLoss):
    """Not torchtitan's own class, so it runs in chunks. It has a metric."""

    def __call__(self, pred, labels, count=None, **inputs):
        metrics = {"label/max": labels.max()} if len(labels) else {}
        return super().__call__(pred, labels, count)[0], metrics


@dataclasses.dataclass
class Plan:
    """The ranks along each of torchtitan's axes, and its other choices."""

    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    pipeline: int = 1
    sequence_parallel: bool = True
    ulysses: bool = False  # context parallelism by all-to-all, and not by gathering keys and values
    tied: bool = False
    recomputes: bool = False
    schedule: str = "1F1B"

    def parallelism(self):
        balancer = None if self.ulysses else HeadTailCPLoadBalancer.Config()
        return ParallelismConfig(
            enable_sequence_parallel=self.sequence_parallel,
            context_parallel_degree=self.context,
            context_parallel_load_balancer=balancer if self.context > 1 else None,
            pipeline_parallel_degree=self.pipeline,
            pipeline_parallel_schedule=self.schedule,
            num_pp_microbatches=MICRO_BATCHES,
        )

    def model_config(self):
        """Its debug model, made narrower and shallower."""
        config = flavors.build_model_config(
            "debugmodel", parallelism=self.parallelism(), seq_len=TOKENS
        )
        config.dim = config.tok_embeddings.embedding_dim = config.lm_head.in_features = WIDTH
        config.norm.normalized_shape, config.enable_weight_tying = WIDTH, self.tied
        config.layers = flavors._build_llama3_layers(
            n_layers=2,
            dim=WIDTH,
            n_heads=HEADS,
            hidden_dim=2 * WIDTH,
            rope=dataclasses.replace(config.layers[0].attention.rope, dim=WIDTH // HEADS),
            attn_backend="flex",
            enable_sp=self.sequence_parallel,
        )
        for layer in config.layers:
            layer.attention.inner_attention.block_size = 5  # it must divide a rank's tokens
        if self.context == 1:
            return config
        kind = "UlyssesFlexInnerAttention" if self.ulysses else "AllGatherKVFlexInnerAttention"
        kinds = {attention.FlexInnerAttention: getattr(cp_attention, kind)}
        return ContextParallelTransform(inner_attention_map=kinds).transform(config)


def exact_losses(weights, config, rotations, tokens, labels):
    """Each token's loss, in plain torch. `weights` has torchtitan's names and layouts."""

    def norm(x, name):
        return F.rms_norm(x, [config.dim], weights[f"{name}.weight"], config.norm.eps)

    def rotated(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * rotations[POSITIONS]).flatten(-2)

    documents = (POSITIONS == 0).cumsum(0)
    sees = (documents[:, None] == documents).tril()
    x = weights["tok_embeddings.weight"][tokens]
    for number in range(len(config.layers)):
        at = f"layers.{number}"
        qkv = norm(x, f"{at}.attention_norm") @ weights[f"{at}.attention.qkv_linear.wqkv.weight"].T
        q, k, v = qkv.unflatten(-1, (HEADS, 3, -1)).transpose(-4, -3).unbind(-2)
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, sees)
        x = x + mixed.transpose(-3, -2).flatten(-2) @ weights[f"{at}.attention.wo.weight"].T
        gate, up = (
            norm(x, f"{at}.ffn_norm") @ w.T for w in weights[f"{at}.feed_forward.w13.weight"]
        )
        x = x + (F.silu(gate) * up) @ weights[f"{at}.feed_forward.w2.weight"].T
    head = weights["tok_embeddings.weight" if config.enable_weight_tying else "lm_head.weight"]
    logits = (norm(x, "norm") @ head.T).flatten(0, -2)
    return F.cross_entropy(logits, labels.flatten(), reduction="none").view(labels.shape)


class Run:
    """One rank's part of the model, its loss and its data."""

    def __init__(self, plan, fused):
        self.plan, self.config = plan, plan.model_config()
        axes = plan.replicate, plan.shard, plan.context, plan.tensor, plan.pipeline
        self.context = ParallelismContext(*axes, 1, dist.get_world_size(), plan.sequence_parallel)
        self.context.build_mesh()
        _clear_sharding_prop_cache()  # it holds the last run's meshes, which FSDP would refuse
        self.loss_fn = ChunkedLoss.Config(num_chunks=3).build()
        if not fused:
            self.loss_fn.loss_fn = OtherLoss(CrossEntropyLoss.Config(global_vocab_size=VOCAB))
        # On a CPU each rank draws its own shard. Only replicas may draw the same.
        torch.manual_seed(dist.get_rank() % (dist.get_world_size() // plan.replicate))
        self._build_model()

        replicas = plan.replicate * plan.shard
        self.replica = dist.get_rank() // (plan.context * plan.tensor) % replicas
        shape, generator = (2, MICRO_BATCHES, replicas, TOKENS), torch.Generator().manual_seed(0)
        self.tokens, self.labels = torch.randint(VOCAB, shape, generator=generator)
        self.labels[0, 0, :7] = self.labels[1, -1, 3:] = -100
        self.count = (self.labels >= 0).sum()

    def _build_model(self):
        with self.context.activate_spmd(), torch.device("meta"):
            model = self.config.build()
        options = {
            "parallelism_context": self.context,
            "training": TrainingConfig(mixed_precision_param="float32"),
            "parallelism": self.plan.parallelism(),
            "local_compile_regions": [],
            "activation_remat": FullActivationRematConfig() if self.plan.recomputes else None,
            "dump_folder": "",
        }
        if self.plan.pipeline > 1:
            self.schedule, self.parts, *_ = model.pipeline(
                device=torch.device("cpu"),
                model_config=self.config,
                loss_fn=self.loss_fn,
                **options,
            )
        else:
            self.parts = [model.parallelize(**options)]
        for part in self.parts:
            with self.context.activate_spmd(), torch.no_grad():
                part.to_empty(device="cpu").init_weights(buffer_device=None)
            for module in part.modules():
                if isinstance(module, FSDPModule):
                    # The plan asks for NCCL's premultiplied sum, by 1. Gloo has only the sum.
                    module.set_force_sum_reduction_for_comms(True)
            if part.lm_head is not None:
                self.loss_fn.set_lm_head(part.lm_head)
                part._skip_lm_head = True

    def parameters(self):
        return {name: x for part in self.parts for name, x in part.named_parameters()}

    def batch(self, number):
        """This rank's tokens, its labels, and the model's keyword arguments."""
        own = number, self.replica
        batch = {"input": self.tokens[own], "labels": self.labels[own], "positions": POSITIONS}
        batch = {name: x.clone() for name, x in batch.items()}  # they get this run's annotations
        with self.context.activate_spmd():
            return self.parts[0].preprocess_inputs(
                batch, parallelism_context=self.context, parallelism=self.plan.parallelism()
            )[:3]

    def step(self):
        """Forward and backward of all micro-batches. Gives this rank's loss."""
        batches, losses = [self.batch(number) for number in range(MICRO_BATCHES)], []
        with self.context.activate_spmd():
            if self.plan.pipeline > 1:
                self._pipeline_step(*zip(*batches, strict=True), losses)
                return sum(losses)
            (model,) = self.parts
            for number, (tokens, labels, keywords) in enumerate(batches, 1):
                model.set_is_last_backward(number == MICRO_BATCHES)
                model.set_reshard_after_backward(number == MICRO_BATCHES)
                model.set_requires_gradient_sync(number == MICRO_BATCHES)
                pred = model(tokens, **keywords)
                losses.append(self.loss_fn(pred, labels, global_loss_token_counts=self.count)[0])
                losses[-1].backward()
        return sum(losses)

    def _pipeline_step(self, tokens, labels, keywords, losses):
        is_first = self.parts[0].tok_embeddings is not None
        is_last = self.parts[-1].lm_head is not None
        self.schedule.step(
            arg_mbs=[(each,) for each in tokens] if is_first else None,
            kwarg_mbs=list(keywords),
            target_mbs=list(labels) if is_last else None,
            losses=losses if is_last else None,
            loss_kwarg_mbs=[{"global_loss_token_counts": self.count}] * MICRO_BATCHES,
            return_outputs=False,
        )

    def exact(self):
        """The present weights of all stages in float64, and the loss of every replica's tokens."""
        own = {name: whole(x).double() for name, x in self.parameters().items()}
        own |= {name: x for part in self.parts for name, x in part.named_buffers()}
        stages = [own] * self.plan.pipeline
        if self.plan.pipeline > 1:
            dist.all_gather_object(stages, own, self.context.get_mesh("pp").get_group())
        weights = {name: x for stage in stages for name, x in stage.items()}
        rotations = weights["layers.0.attention.rope.cache"].to(torch.complex128)
        weights = {name: x.requires_grad_() for name, x in weights.items() if "rope" not in name}
        return weights, exact_losses(weights, self.config, rotations, self.tokens, self.labels)

    def check_gradients(self, weights, loss):
        """Each parameter's against its own size, however small that is beside the others'."""
        parameters = self.parameters()
        expected = torch.autograd.grad(loss, [weights[name] for name in parameters])
        for (name, parameter), right in zip(parameters.items(), expected, strict=True):
            assert_close(whole(parameter.grad), right, 1e-5, name)

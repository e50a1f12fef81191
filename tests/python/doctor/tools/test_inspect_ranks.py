"""`inspect` on what two real ranks save of their DTensors."""

import torch
from safetensors.torch import save_file
from torch import distributed as dist

from ranks import needs_sharding, on_ranks
from saved_files import errors, save_distributed, unread, values


def weights():
    half_zero = torch.cat([torch.ones(2, 4), torch.zeros(2, 4)])
    whole = {"same": torch.arange(35.0).view(5, 7), "moved": half_zero, "row": torch.ones(1, 2)}
    return {**whole, "nan": torch.ones(4, 4)}


def save(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def sharded(state, dimension):
        return {name: distribute_tensor(x, mesh, [Shard(dimension)]) for name, x in state.items()}

    mesh, after = init_device_mesh("cpu", (2,)), weights()
    after["moved"][0, -1] += 1
    after["nan"][-1, -1] = torch.nan
    save_distributed(sharded(weights(), 1), folder / "before")
    save_distributed({"model": sharded(after, 0)}, folder / "after")
    dcp.save(sharded(after, 0), checkpoint_id=folder / "apart", use_collectives=False)
    torch.save(sharded(after, 0), folder / "ranks" / f"rank_{dist.get_rank()}.pt")


@needs_sharding
def test_sharded_tensors(tmp_path):
    (tmp_path / "ranks").mkdir()
    on_ranks(2, save, tmp_path)
    save_file(weights(), tmp_path / "whole")
    expected = {name: x.double() for name, x in weights().items()}
    torch.testing.assert_close(values(tmp_path / "before"), expected, rtol=0, atol=0)
    assert errors(tmp_path / "whole", tmp_path / "after") == {"update_lost": ["same"]}
    for before in "before", "whole":
        found = errors(tmp_path / "after", tmp_path / before)
        assert found == {"non_finite": ["model.nan"], "update_lost": ["model.same"]}
    assert errors(tmp_path / "after" / "__0_0.distcp") == {}
    assert errors(tmp_path / "after" / "__1_0.distcp")["non_finite"] == ["model.nan"]
    assert errors(tmp_path / "ranks")["non_finite"] == ["rank_1.pt:nan"]
    assert errors(tmp_path / "apart") == {"non_finite": ["nan"]}
    for path in (tmp_path / "apart").glob("__1*"):
        path.unlink()
    assert "has chunks that are in no file" in unread(tmp_path / "apart")

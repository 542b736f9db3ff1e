import pytest
import torch

from meshtune import UserError
from meshtune.components.checkpoint import staging, state, storage
from meshtune.components.checkpoint.storage import Pieces
from meshtune.components.parallel.mesh import Mesh
from tests.ranks import run_on_ranks
from tests.unit_tests.checkpoint.test_resume import stored

LAYOUTS = [
    "distributed.strategy=ddp",
    "distributed.strategy=ddp distributed.tp_size=2",
    "distributed.dp_replicate_size=2",
    "distributed.strategy=megatron_fsdp distributed.tp_size=2",
]


def staged_elements(job):
    by_layout = []
    for layout in LAYOUTS:
        trainer = job.trainer(layout)
        tensors, _ = state.snapshot(
            trainer.engine.sharder, trainer.engine.optimizer, staging.own_share(trainer.engine.sharder)
        )
        counts = {key: torch.zeros(trainer.engine.sharder.shapes[key.removeprefix("model/")]) for key in tensors}
        for key, pieces in tensors.items():
            for offsets, part in pieces.parts.items():
                counts[key][tuple(slice(at, at + size) for at, size in zip(offsets, part.shape, strict=True))] += 1
        by_layout.append(counts)
    return by_layout


def test_replicas_share_the_writing_and_each_element_is_written_once(job):
    sizes = {f"model/{name}": weight.shape for name, weight in job.trainer().engine.sharder.tensors.items()}
    total = sum(shape.numel() for shape in sizes.values())
    for layout, by_rank in zip(LAYOUTS, zip(*run_on_ranks(4, staged_elements, job), strict=True), strict=True):
        for key, shape in sizes.items():
            assert torch.equal(sum(counts[key] for counts in by_rank if key in counts), torch.ones(shape)), layout
        assert max(sum(count.sum() for count in counts.values()) for counts in by_rank) < 0.28 * total, layout


@pytest.mark.parametrize("shape", [(1100, 1024), (3, 700, 1001), (2_200_001,), (1024, 1024), (5, 3), ()])
def test_the_copy_wastes_little_of_its_powers_of_two_and_loads_as_one_tensor(tmp_path, shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    copies = staging.host_copies({"key": Pieces.whole(tensor)}, tensor.device)
    expected = tensor.clone()
    tensor.zero_()
    pinned = sum(1 << (part.untyped_storage().nbytes() - 1).bit_length() for part in copies["key"].parts.values())
    assert pinned <= 1.06 * tensor.nbytes + 2**19
    storage.save(tmp_path, copies, None)
    assert torch.equal(stored(tmp_path)["key"], expected)


def run_where_gloo_cannot_connect(job):
    groups = Mesh.background_group.func

    def without_an_interface(mesh):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "absent0")
            return groups(mesh)

    Mesh.background_group = property(without_an_interface)
    job.run("checkpoint.enabled=false step_scheduler.max_steps=1")
    with pytest.raises(UserError, match="Set GLOO_SOCKET_IFNAME"):
        job.run(f"output_dir={job.folder}/other")


def test_only_checkpoints_need_the_gloo_group_and_its_failure_names_the_fix(job):
    run_on_ranks(2, run_where_gloo_cannot_connect, job, timeout=60)
    assert job.final_weights()

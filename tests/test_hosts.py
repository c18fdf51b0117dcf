import pytest

from tidar_jax.hosts import local_gpus


@pytest.mark.parametrize(
    ("by_node", "visible", "task", "expected"),
    [
        ("1(x2)", "0,1,2,3", 0, [0, 1, 2, 3]),
        ("4(x2)", "0,1,2,3", 3, [3]),
        ("4,2", "0,1,2,3", 1, [2, 3]),
        ("4(x2)", "2", 2, [0]),
        ("4(x2)", "", 2, None),
    ],
)
def test_slurms_tasks_share_all_of_a_nodes_gpus(by_node, visible, task, expected):
    slurm = {"SLURM_STEP_TASKS_PER_NODE": by_node, "SLURM_NODEID": "1", "SLURM_LOCALID": str(task)}
    assert local_gpus(slurm | {"CUDA_VISIBLE_DEVICES": visible}) == expected
    assert (
        local_gpus(slurm | {"CUDA_VISIBLE_DEVICES": visible, "OMPI_COMM_WORLD_SIZE": "8"}) is None
    )

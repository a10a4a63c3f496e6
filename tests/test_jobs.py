"""Real jobs of several processes, in torch, Paddle and JAX. All their sockets are on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.checks import assert_same
from tests.paddle_rendezvous import rendezvous
from tests.servers import eventually

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_fsdp.py"
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


def kill_job(launcher):
    """The workers have sessions of their own, and would outlive their launcher."""
    lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    workers = [int(pid) for path in lists for pid in path.read_text().split()]
    for pid in (launcher.pid, *workers):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def torchrun(environment, size, *arguments):
    # The ranks meet in files, because torch's TCP store listens on every interface.
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
        command += ["--local-addr=127.0.0.1", f"--log-dir={folder}", "--", EXAMPLE]
        command += [f"--init-method=file://{folder}/ranks", "--every=3", *arguments]
        environment = environment | LOCAL | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
            try:
                yield launcher
            finally:
                if launcher.poll() is None:
                    kill_job(launcher)


def finish(process, status=0):
    lines = process.communicate(timeout=250)[0].splitlines()
    assert process.returncode == status
    return lines


def test_fsdp_is_killed_in_mid_save_and_resumes_on_4_ranks_and_on_3(server, proxy, client, name):
    through_proxy = server.environment | {"TENSORHOLD_URL": proxy.url}
    packs, killed = [], threading.Event()

    def kill_in_the_second_save(call):
        if call == "put_pack" and client.names(name):
            packs.append(call)
            if len(packs) == 3:
                kill_job(job)
                killed.set()
            if len(packs) >= 3:
                killed.wait()

    proxy.on_call = kill_in_the_second_save
    with torchrun(through_proxy, 4, f"--name={name}", "--steps=9") as job:
        unbroken = job.communicate(timeout=250)[0].splitlines()
    assert (job.returncode, len(unbroken)) == (-signal.SIGKILL, 7)
    assert [version.step for version in client.versions(name)] == [3]

    with torchrun(server.environment, 4, f"--name={name}", "--steps=6") as job:
        assert finish(job) == ["starting after step 3", *unbroken[4:]]

    with torchrun(server.environment, 3, f"--name={name}", f"--fork={name}/3", "--steps=12") as job:
        assert finish(job)[0] == "starting after step 6"
    of_four = client.load(name, step=6, exclude="rng")
    assert_same(client.load(f"{name}/3", step=6, exclude="rng"), of_four)
    assert of_four["opt"]["state"]["head.weight"]["exp_avg"].abs().sum() > 0
    losses = [version.metrics["loss"] for version in client.versions(name) + client.versions(f"{name}/3")[1:]]
    assert len(losses) == 4
    assert losses == sorted(losses, reverse=True)


def run_pair(server, script, *arguments, environment_of=lambda rank: {}, status=0):
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(2):
            command = [sys.executable, "-W", "ignore", "-c", script, str(rank), *map(str, arguments)]
            environment = server.environment | LOCAL | environment_of(rank)
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [json.loads(finish(process, status)[-1]) for process in processes]


# The layer is split by columns, which needs no collective: Paddle's rendezvous listens on every interface.
PADDLE_JOB = """if True:
    import json, sys, paddle, paddle.distributed as dist, tensorhold
    name, seed = sys.argv[2], int(sys.argv[3])
    paddle.seed(seed)
    mesh, client = dist.ProcessMesh([0, 1], dim_names=["x"]), tensorhold.Client()
    layer = paddle.nn.Linear(4, 6, bias_attr=False)
    layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
    optimizer = paddle.optimizer.AdamW(0.1, parameters=layer.parameters())
    if seed:
        optimizer = dist.shard_optimizer(optimizer)
    rows = paddle.arange(10.0).reshape([5, 2]) + seed
    state = {
        "model": layer,
        "opt": optimizer,
        "uneven": dist.shard_tensor(rows, mesh, [dist.Shard(0)]),
        "same": dist.shard_tensor(rows, mesh, [dist.Replicate()]),
        "rank": dist.get_rank() + seed,
    }
    last, losses = client.resume(name, into=state, distributed=True), {}
    for step in range(last.step + 1 if last else 1, 5):
        errors = (layer(dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Replicate()])) - 1.0).square()
        errors.backward(errors.detach())
        optimizer.step()
        optimizer.clear_grad()
        losses[step] = errors._local_value().sum().item()
        if step == 2:
            client.save(state, name, step=step, distributed=True)
    print(json.dumps([losses, state["rank"], state["uneven"]._local_value().tolist()]))
"""


def paddle_environment(rank):
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:0,127.0.0.1:0",
        "PADDLE_CURRENT_ENDPOINT": "127.0.0.1:0",
        "PADDLE_DISTRI_BACKEND": "gloo",
    }


@pytest.mark.paddle
def test_a_paddle_job_of_two_processes_resumes(server, client, name):
    unbroken = run_pair(server, PADDLE_JOB, name, 0, environment_of=paddle_environment)
    resumed = run_pair(server, PADDLE_JOB, name, 7, environment_of=paddle_environment)
    assert resumed == [[{step: losses[step] for step in "34"}, *rest] for losses, *rest in unbroken]
    assert unbroken[0][0] != unbroken[1][0]
    whole = client.load(name, framework="numpy")
    assert_same([whole["uneven"], whole["same"]], [np.arange(10, dtype="float32").reshape(5, 2)] * 2)
    assert whole["opt"]["state"]["weight"]["moment1"].shape == (4, 6)


PADDLE_REPLICAS = """if True:
    import json, os, signal, sys, paddle, paddle.distributed as dist, tensorhold
    from paddle.base import core
    rank, name, port, seed = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    store = core.TCPStore("127.0.0.1", port, is_master=False, world_size=2, timeout=100)
    core.create_or_get_global_tcp_store = lambda: store
    dist.init_parallel_env()
    paddle.seed(seed + rank)
    layers = paddle.nn.Sequential(paddle.nn.Linear(4, 3), paddle.nn.BatchNorm1D(3), paddle.nn.Linear(3, 1))
    model, client = paddle.DataParallel(layers), tensorhold.Client()
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    state = {"model": model, "opt": optimizer}
    last, losses = client.resume(name, into=state, distributed=True), {}
    for step in range(last.step + 1 if last else 1, 5):
        batch = (paddle.arange(20.0).reshape([5, 4]) * (step + 7 * rank)).sin()
        (loss := (model(batch) - 1.0).square().mean()).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses[step] = loss.item()
        if step == 2:
            client.save(state, name, step=step, distributed=True)
    print(json.dumps([losses, layers[0].weight.tolist(), layers[1]._mean.tolist()]), flush=True)
    dist.barrier()
    if not last:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.paddle
def test_paddles_data_parallel_is_killed_and_resumes(server, client, name):
    def run(seed, status):
        with rendezvous() as port:
            return run_pair(
                server, PADDLE_REPLICAS, name, port, seed, environment_of=paddle_environment, status=status
            )

    killed = run(0, -signal.SIGKILL)
    assert run(7, 0) == [[{step: losses[step] for step in "34"}, *rest] for losses, *rest in killed]
    # The ranks have their own batches and statistics, so only the all-reduce keeps their weights equal.
    assert [first == second for first, second in zip(*killed, strict=True)] == [False, True, False]
    assert "0.weight" in client.load(name, framework="numpy")["opt"]["state"]


JAX_JOB = """if True:
    import json, sys, jax, numpy, tensorhold
    rank, name, address = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, whole = jax.sharding.Mesh(jax.devices(), "x"), numpy.arange(16, dtype="int32").reshape(4, 4)

    def placed(array, *spec):
        return jax.make_array_from_callback((4, 4), jax.NamedSharding(mesh, jax.P(*spec)), array.__getitem__)

    client = tensorhold.Client()
    client.save([placed(whole, "x"), placed(whole)], name, distributed=True)
    state = [placed(0 * whole, None, "x"), placed(0 * whole, "x")]
    client.resume(name, into=state, distributed=True)
    print(json.dumps([[it.data.ravel().tolist() for it in array.addressable_shards] for array in state]))
"""


def test_a_jax_job_of_two_processes_reshards(server, client, name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    whole = np.arange(16).reshape(4, 4)
    assert run_pair(server, JAX_JOB, name, address) == [
        [whole.T[at : at + 2].tolist(), whole[at : at + 2].tolist()] for at in (0, 2)
    ]
    assert len(client.versions(name)) == 1


ONE_RANK = """
import sys, numpy, tensorhold, torch.distributed
name, meeting_file, rank, value = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{meeting_file}", rank=int(rank), world_size=2)
sys.stdin.readline()
tensorhold.save(tensorhold.Shard(numpy.array([int(value)]), [int(rank)], [2]), name, step=1, distributed=True)
"""


def test_two_torch_jobs_that_look_alike_never_mix(server, client, name, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [
        server.python(ONE_RANK, f"th://{name}", tmp_path / str(job), rank, job, stdin=subprocess.PIPE)
        for job, rank in [(1, 0), (2, 1), (2, 0), (1, 1)]
    ]
    joined = f"SELECT coalesce(sum(joined), 0) FROM meetings WHERE name = '{name}'"
    for before, process in enumerate(ranks):
        print(file=process.stdin, flush=True)
        eventually(lambda: server.sql(joined)[0][0] > before, 100)  # noqa: B023
    for process in ranks:
        process.communicate(timeout=100)
    assert sorted(client.load(name, version=version).tolist() for version in (1, 2)) == [[1, 1], [2, 2]]

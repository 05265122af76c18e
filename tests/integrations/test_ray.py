"""The tensor transport: in the real Ray, and then with its methods called as Ray does."""

import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

import aiordma
import aiordma.sync

from ..support.helpers import MIB, until
from ..support.programs import ROOT
from ..support.slow_link import carried, run_on_slow_link

# The PID namespace ends whatever Ray leaves running.
CONTAINED = "unshare", "-rnmpf", "--mount-proc", "--kill-child"


def test_tensors_pass_between_actors_on_two_nodes():
    if subprocess.run([*CONTAINED, "true"]).returncode:
        pytest.skip("user namespaces are not allowed here")
    command = *CONTAINED, sys.executable, "-m", "tests.support.ray_program"
    with tempfile.TemporaryDirectory() as home:  # short, since Ray's sockets go there
        variables = os.environ | {"HOME": home, "XDG_CONFIG_HOME": home, "RAY_TMPDIR": home}
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        result = subprocess.run(
            command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=200
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"moved", "kept", "filled", "freed", "spared"} <= set(result.stdout.splitlines())
    assert "1048576.0" in result.stdout.splitlines(), "the output of the how-to page's program"


def new_transport():
    from aiordma.ray import _Transport

    transport = _Transport()
    transport._address = aiordma.sync.submit(transport._lender.listen, "127.0.0.1").result()
    return transport


@pytest.fixture
def ends():
    made = new_transport(), new_transport()
    yield made
    for each in made:
        for side in (each._borrower, each._lender):
            aiordma.sync.submit(side.aclose).result()


def fetch(receiver, metadata, targets=None, timeout=-1):
    fetching = receiver.fetch_multiple_tensors(
        "id", pickle.loads(pickle.dumps(metadata)), 0, targets
    )
    return receiver.wait_fetch_complete(fetching, timeout)


@pytest.mark.parametrize("size", [5, MIB])
def test_tensors_arrive_as_returned_however_they_are_changed_afterwards(ends, size):
    import torch

    source, receiver = ends
    weights = [torch.ones(3, dtype=torch.uint8)]
    weights += [torch.nn.Parameter(torch.ones(size)) for _ in range(4)]
    alias = weights[1].detach().numpy()
    metadata = source.extract_tensor_transport_metadata("id", weights)
    alias += 1
    weights[2].data.add_(1)
    weights[3].grad = torch.ones(size)
    torch.optim.SGD([weights[3]], lr=1, fused=True).step()
    retried = source.extract_tensor_transport_metadata("id", weights)
    weights[4].untyped_storage().resize_(0)
    for each in (metadata, retried):
        assert all(tensor.eq(1).all() for tensor in fetch(receiver, each))
    with pytest.raises(aiordma.AccessError, match="storage"):
        source.extract_tensor_transport_metadata("freed", weights)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_copies_of_tensors_reuse_memory_only_once_their_object_is_freed(ends, monkeypatch):
    import torch
    from ray.exceptions import RayDirectTransportError

    (source, receiver), sizes, allocate = ends, [], aiordma.allocate
    monkeypatch.setattr(aiordma, "allocate", lambda n: sizes.append(n) or allocate(n))
    kept = source.extract_tensor_transport_metadata("kept", [torch.zeros(MIB)])
    for step in range(1, 11):
        made = source.extract_tensor_transport_metadata("id", [torch.full([MIB], float(step))])
        assert fetch(receiver, made)[0].eq(step).all()
        source.garbage_collect("id", made, None)
        await until(lambda: any(source._spares._by_size.values()))
    assert sizes == [4 * MIB] * 2
    assert not fetch(receiver, kept)[0].any()
    with pytest.raises(RayDirectTransportError, match="no longer holds"):
        fetch(receiver, made)


def test_filling_target_tensors_tells_autograd(ends):
    import torch

    source, receiver = ends
    loss = (target := torch.nn.Parameter(torch.zeros(9))).square().sum()
    fetch(receiver, source.extract_tensor_transport_metadata("id", [torch.ones(9)]), [target])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_the_key_that_comes_with_the_tensors_opens_them_and_it_never_shows(ends, logs):
    import torch
    from ray.exceptions import RayDirectTransportError

    source, receiver = ends
    metadata = source.extract_tensor_transport_metadata("id", [torch.ones(9)])
    with pytest.raises(aiordma.AuthError):
        aiordma.sync.connect(metadata.address.host, metadata.address.port)
    with pytest.raises(RayDirectTransportError, match="has ended") as refusal:
        fetch(receiver, replace(metadata, key=receiver._key))
    assert fetch(receiver, metadata)[0].sum() == 9
    shown = repr([metadata, refusal.value, vars(receiver._borrower), logs(), logs("info")])
    assert metadata.key not in shown and receiver._key not in shown


def fetch_slowly():
    import torch

    source, receiver, target = new_transport(), new_transport(), torch.zeros(MIB // 4)
    fetch(receiver, source.extract_tensor_transport_metadata("first", [torch.ones(1)]))
    metadata = source.extract_tensor_transport_metadata("id", [torch.ones_like(target)])
    fetch(receiver, metadata, [target], timeout=0.8)
    carried_once = carried()
    with pytest.raises(TimeoutError):
        fetch(receiver, metadata, timeout=0.1)
    return target.eq(1).all().item(), carried_once


def test_a_timeout_does_not_leave_target_tensors_half_new_on_a_slow_link():
    is_whole, nbytes = run_on_slow_link(fetch_slowly).value
    assert is_whole and MIB < nbytes < 1.25 * MIB

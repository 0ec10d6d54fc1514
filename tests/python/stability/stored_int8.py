"""A prepared and a converted network in each form that users keep. The sample predates plans."""

import contextlib
import warnings

import torch
from torch import nn

import roundel.torch as rt

from .inputs import values


class _Network(nn.Module):
    """Its float calls are exact on every machine, and one of them could be an int8 layer."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 3)
        self.swap = nn.Buffer(torch.eye(4).flip(0))

    def forward(self, x):
        x = self.body(x)
        noisy = x + torch.randn_like(x) if self.training else x
        return self.head(((x + noisy / 2) @ self.swap).amax(1))


def _data(key):
    return torch.from_numpy(values((8, 2, 6), key)).float()


def _prepared(key):
    model = _Network().eval()
    for index, p in enumerate(model.parameters()):
        p.detach().copy_(torch.from_numpy(values(p.shape, key + index)))
    return rt.prepare(model, _data(key))


@contextlib.contextmanager
def _checkpoints():
    from torch.distributed import checkpoint  # Slow to import, and only this needs it.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # It notes the lone process.
        yield checkpoint


def write(folder):
    prepared = rt.calibrate(_prepared(30), _data(30))
    converted = rt.convert(prepared)
    torch.save([prepared.state_dict(), converted.state_dict()], folder / "states.pt")
    torch.save([prepared, converted], folder / "models.pt")
    with _checkpoints() as checkpoint, contextlib.chdir(folder):  # It records its path.
        checkpoint.save(prepared.state_dict(), checkpoint_id=".")
    return {"y": converted(_data(21))}


def read(folder):
    states = torch.load(folder / "states.pt")
    pickled, whole = torch.load(folder / "models.pt", weights_only=False)
    prepared = _prepared(40)
    state = prepared.state_dict()
    with _checkpoints() as checkpoint:
        planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
        checkpoint.load(state, checkpoint_id=folder, planner=planner)
    models = [whole, rt.convert(pickled)]
    for each in (state, states[0], pickled.state_dict()):
        prepared.load_state_dict(each)
        models.append(rt.convert(prepared))
        other = rt.convert(rt.calibrate(prepared, _data(40)), min_sqnr=-torch.inf)
    other.load_state_dict(states[1])
    y = other(_data(21))
    assert all(torch.equal(each(_data(21)), y) for each in models)
    return {"y": y}

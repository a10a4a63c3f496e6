"""Paddle's layers, optimizers and scalers."""

import pytest

import tensorhold
from tests.checks import assert_same, paddle

pytestmark = pytest.mark.paddle


def test_paddles_scaler(round_trip):
    saved, loaded = (paddle.amp.GradScaler(init_loss_scaling=scale) for scale in (8.0, 2.0))
    round_trip({"scaler": saved}, into={"scaler": loaded})
    assert_same(loaded.state_dict(), saved.state_dict())


def test_paddles_scheduler(round_trip):
    saved, loaded = (paddle.optimizer.lr.StepDecay(rate, 2) for rate in (8.0, 2.0))
    round_trip([saved], into=[loaded])
    assert_same(loaded.state_dict(), saved.state_dict())


def paddle_job(order, kind="AdamW", dtype="float32", scheduled=True, **options):
    model = paddle.nn.LayerDict({name: paddle.nn.Linear(3, 3) for name in order})
    model["c"].weight = model["a"].weight
    model["c"].bias.stop_gradient = True
    model.to(dtype=dtype)
    groups = [{"params": [it for it in model.parameters() if it.ndim == ndim]} for ndim in (1, 2)]
    rate = paddle.optimizer.lr.StepDecay(0.01, 2) if scheduled else 0.01 * (1 + order.index("a"))
    optimizer = getattr(paddle.optimizer, kind)(learning_rate=rate, parameters=groups, **options)
    return {"opt": optimizer, "model": model}


def train_paddle(job, steps=3):
    for _ in range(steps):
        for at, name in enumerate("abc"):
            for parameter in job["model"][name].parameters():
                if not parameter.stop_gradient:
                    (parameter.astype("float32") - at).square().sum().backward()
        job["opt"].step()
        job["opt"].clear_grad()
        if not isinstance(rate := job["opt"]._learning_rate, float):
            rate.step()
    return {name: it.tolist() for name, it in job["model"].state_dict().items()}


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "Momentum", "scheduled": False},
        {"kind": "Adam", "use_multi_tensor": True},
        {"kind": "RMSProp"},
        {"kind": "SGD"},
    ],
    ids=str,
)
def test_paddle_resumes_exactly_with_its_layers_in_another_order(round_trip, options, steps_before):
    unbroken, resumed = paddle_job("abc", **options), paddle_job("cba", **options)
    train_paddle(unbroken)
    train_paddle(resumed, steps_before)
    round_trip(unbroken, into=resumed)
    assert train_paddle(resumed) == train_paddle(unbroken)
    assert len(resumed["opt"].state_dict()) == len(unbroken["opt"].state_dict())


def test_paddles_master_weights(round_trip):
    saved, loaded = (paddle_job(order, dtype="float16", multi_precision=True) for order in ("abc", "cba"))
    # The CPU has no kernel for such a step, so the state is made as a step would make it.
    weight = saved["model"]["b"].weight
    saved["opt"]._create_accumulators(paddle.base.framework.default_main_program().global_block(), [weight])
    saved["opt"]._master_weights[weight.name].set_value(master := paddle.rand([3, 3]))
    round_trip(saved, into=loaded)
    weight = loaded["model"]["b"].weight
    assert_same(loaded["opt"].state_dict()["master_weights"], {weight.name: master})
    assert loaded["opt"]._get_accumulator_master("moment1", weight).dtype == paddle.float32


def test_a_fresh_paddle_optimizer_is_checked_first(round_trip):
    saved, job = paddle_job("abc"), paddle_job("abc", amsgrad=True)
    train_paddle(saved)
    with pytest.raises(tensorhold.InvalidDataError, match=r"'opt/state/b.bias/moment2_max': into= has it"):
        round_trip(saved, into=job)
    assert list(job["opt"].state_dict()) == ["LR_Scheduler"]
    assert job["opt"]._learning_rate.last_epoch == 0

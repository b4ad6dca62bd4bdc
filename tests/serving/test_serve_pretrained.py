"""Real models, loaded as their users load them. Those that download skip when they cannot."""

import contextlib
import functools

import numpy as np
import pytest
import torch

import shm_ring
from shm_ring import Args, Ragged

from support import environment_with_timm, python, run

pytestmark = pytest.mark.timeout(300)
assert_near = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)


@contextlib.contextmanager
def downloading(name):
    try:
        yield name
    except (OSError, ValueError) as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")


def nudge(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.97)
    return model


def test_the_methods_of_a_stable_baselines3_policy():
    sb3 = pytest.importorskip("stable_baselines3")
    agent = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, device="cpu")
    obs, policy = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32), agent.policy
    with shm_ring.serve(
        functools.partial(policy.forward, deterministic=True),
        example=agent.observation_space,
        methods={"predict_values": agent.observation_space},
        rows=32,
        device="cpu",
    ) as server:
        client, values = server.client(), []
        for _ in range(2):
            np.testing.assert_array_equal(client(obs)[0], agent.predict(obs, deterministic=True)[0])
            values.append(client.methods.predict_values(obs))
            assert_near(values[-1], policy.predict_values(torch.from_numpy(obs)).detach())
            server.update(agent.learn(64).policy)
    assert not np.allclose(*values)


RESNET = """
    import importlib.util, sys, numpy as np, shm_ring, torch
    if not importlib.util.find_spec("timm"):
        sys.exit(print("timm is not installed"))
    import timm
    try:
        model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        sys.exit(print(f"timm/resnet18.a1_in1k cannot be downloaded: {error}"))

    images = np.random.default_rng(0).normal(size=(3, 3, 96, 96)).astype(np.float32)
    with shm_ring.serve(model, example=images[0], device="cpu") as server, torch.no_grad():
        assert model.training
        client = server.client()
        for _ in range(2):
            replies = [pending.result() for pending in list(map(client.submit, images))]
            alone = model.eval()(torch.from_numpy(images))
            np.testing.assert_allclose(replies, alone, rtol=1e-3, atol=1e-4)
            model.conv1.weight *= 0.9
            server.update(model)
    print("equal")
"""


@pytest.mark.slow
def test_resnet18_from_timm():
    verdict = run(python(RESNET), patience=280, env=environment_with_timm()).stdout
    if "not installed" in verdict or "cannot be downloaded" in verdict:
        pytest.skip(verdict.splitlines()[0])
    assert verdict == "equal\n"


@pytest.mark.slow
def test_distilbert_for_sentiment():
    transformers = pytest.importorskip("transformers")
    with downloading("distilbert/distilbert-base-uncased-finetuned-sst-2-english") as name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    texts = ["Superb.", "A dull, slow film that I would not wish on anyone at all.", "I loved it"]
    tokenize = functools.partial(tokenizer, return_token_type_ids=False)
    tokens = Ragged(np.int64(0), max=512)
    example = Args(input_ids=tokens, attention_mask=tokens)
    with shm_ring.serve(model, example=example, device="cpu") as server, torch.no_grad():
        client = server.client()
        for _ in range(2):
            flights = [client.submit(**tokenize(text)) for text in texts]
            logits = np.array([pending.result()["logits"] for pending in flights])
            alone = [model(**tokenize(text, return_tensors="pt")).logits[0] for text in texts]
            assert_near(logits, alone)
            assert logits.argmax(1).tolist() == [1, 0, 1]
            server.update(nudge(model))

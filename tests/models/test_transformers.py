"""Pretrained models that take or return objects. Each served reply equals the model's own.

The packages are imported inside functions, so that `make test` can collect this file without them.
"""

import sys
from pathlib import Path

import pytest

from shm_ring import Ragged, RemoteError, serve

from support import environment_with_timm, run

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]
BATCHES = {"device": "cpu", "max_batch": 8, "max_wait": 0.5}


def ask_together(server, requests):
    """Return the replies, of which some must have shared a batch."""
    client = server.client()
    replies = [pending.result() for pending in list(map(client.submit, requests))]
    assert server.stats()["mean_batch"] > 1
    return replies


def test_a_pipeline_finds_names():
    from transformers import pipeline

    pipe = pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="simple", device="cpu")
    texts = ["Ada Lovelace was born in London.", "nobody", "Nokia of Finland opened a lab in Paris"]
    with serve(lambda ts: pipe(ts, batch_size=len(ts)), example=object, **BATCHES) as server:
        replies = ask_together(server, texts)
        with pytest.raises(RemoteError):
            server.client()(3.5)
        assert server.client()("nobody") == []
    assert [name["word"] for name in replies[2]] == ["Nokia", "Finland", "Paris"]
    for text, reply in zip(texts, replies, strict=True):
        assert reply == [pytest.approx(name, abs=1e-4) for name in pipe(text)]


@pytest.mark.parametrize("example", [object, Ragged(str, max=200)], ids=["object", "text"])
def test_t5_translates(example):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")

    def generate(texts):
        tokens = model.generate(
            **tokenizer(texts, padding=True, return_tensors="pt"), max_length=32
        )
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    sentences = ["The house is wonderful.", "Thanks", "I would like a room with a view of the sea."]
    texts = [f"translate English to German: {sentence}" for sentence in sentences]
    with serve(generate, example=example, returns=object, **BATCHES) as server:
        replies = ask_together(server, texts)
    assert replies == [generate([text])[0] for text in texts]
    assert replies[0] == "Das Haus ist wunderbar."


@pytest.fixture(scope="module")
def speech():
    """Three sentences of different lengths, spoken at 16 kHz."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", path + end) for end in ("", ".json")]
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "The weather is nice today. Good morning. Please open the window before you leave."
    return [
        resample_poly(sentence.audio_float_array, 16000, sentence.sample_rate)
        for sentence in voice.synthesize(text, steady)
    ]


def test_whisper_transcribes_sounds_of_any_length(speech):
    from transformers import pipeline

    pipe = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    with serve(lambda sounds: pipe(sounds, batch_size=8), example=object, **BATCHES) as server:
        replies = ask_together(server, speech)
    assert replies == [pipe(sound) for sound in speech]
    assert "weather is nice" in replies[0]["text"] and "window" in replies[2]["text"]


def test_whisper_takes_typed_features_and_returns_text(speech):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    def transcribe(features):
        tokens = model.generate(features, language="en", max_new_tokens=16)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    features = processor(speech, sampling_rate=16000, return_tensors="pt").input_features
    with serve(transcribe, example=features[0], returns=object, **BATCHES) as server:
        replies = ask_together(server, features)
    assert replies == [transcribe(each[None])[0] for each in features]
    assert "morning" in replies[1]


def test_detr_finds_boxes():
    """It needs timm, so it runs in a process of its own."""
    program = Path(__file__).with_name("detr.py")
    assert run([sys.executable, program], 850, env=environment_with_timm()).stdout == "equal\n"

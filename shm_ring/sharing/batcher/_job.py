"""The batcher's job: it takes plans from stand-ins, runs them, and drops those of freed models."""

import logging
import pickle
import time
from typing import Any

import torch

from ..._process import linux
from ..._transport.batcher import Batcher
from ..._transport.segment import Segment
from ...serving._config import ChannelAddress, ModelSignature
from ...serving.backends._host import rehearse
from ...serving.backends._protocol import Backend, Call
from ...serving.batcher._pipeline import Pipeline
from .. import _plan, _status
from .._plan import Install, Lookup, Refusal, Report, Ticket
from ..tracing._verdict import GRADIENTS
from ._calls import Model, PlanCall
from ._exchange import Exchange
from ._tuner import PERIOD, Tuner, Way

_logger = logging.getLogger("shm_ring")

_MOST_PLANS, _MOST_REFUSALS = 128, 4096
_LONGEST_CLAIM = 10.0  # seconds, after which another process may make the same plan
_IDLE_PERIOD = 0.5
_FASTER_IN_ACTORS = "for now that is faster"
# These are no surprise, and nothing that the user would want to change.
_EXPECTED = (GRADIENTS, _FASTER_IN_ACTORS, "it takes no tensor")

_Key = tuple[int, bytes]  # a model, and the digest of a traced call


class SharingJob:
    _exchange: Exchange
    _pipeline: Pipeline

    def __init__(self, backend: Backend, *, chooses_threads: bool) -> None:
        self._backend = backend
        self._is_on_gpu = backend.device.type != "cpu"
        self._chooses_threads = chooses_threads and not self._is_on_gpu
        self.signature = ModelSignature([m.request.spec for m in backend.config.methods], [], False)
        self._models: dict[int, Model] = {}
        self._plans: dict[_Key, PlanCall] = {}
        self._refusals: dict[_Key, Refusal] = {}
        self._claims: dict[_Key, tuple[int, float]] = {}
        self._tuner = Tuner(self._ways())
        self._due_at, self._calls_seen = 0.0, 0

    def join(self, segment: Segment, address: ChannelAddress, memfd: int) -> None:
        """A successor starts with no plans, and the stand-ins send theirs again."""

    def pipeline(self, batcher: Batcher) -> Pipeline:
        most_bytes = self.signature.replies[0].max_length
        self._exchange = Exchange(batcher, most_bytes, lambda: self._due_at)
        self._stages = self._backend.stages([], batcher._max_batch)
        self._pipeline = Pipeline(
            self._exchange, self._backend, [], self._stages, self._attend, self
        )
        return self._pipeline

    # As the pipeline's `Reviewer`: on a GPU, a plan's weights are copies that must be kept up.

    def is_needed(self) -> bool:
        return bool(self._is_on_gpu)

    def is_behind(self) -> bool:
        assert self._exchange.gathered
        return self._exchange.gathered.model.follower.is_behind()

    def catch_up(self) -> bool:
        assert self._exchange.gathered
        self._exchange.gathered.model.follower.catch_up()
        self._backend.synchronize()
        return False

    def wants_rows(self, call: Any) -> bool:
        return False

    def note(self, *rows: Any) -> None:
        raise AssertionError("it wants none")

    def _attend(self) -> None:
        if control := self._exchange.control:
            try:
                answer = self._answer(pickle.loads(control[1][0]))
            except OSError as error:  # the asker has died, or its files are closed to others
                answer = Refusal(f"the batcher cannot open its files ({error.strerror})")
            self._exchange.answer_control(pickle.dumps(answer))
        if (now := time.monotonic()) >= self._due_at:
            self._drop_freed_models()
            calls = sum(model.status.calls() for model in self._models.values())
            self._tune(now, calls)
            self._due_at = now + (PERIOD if calls != self._calls_seen else _IDLE_PERIOD)
            self._calls_seen = calls

    def _answer(self, message: Lookup | Install | Report) -> Any:
        about = message.about
        if about.model not in self._models:
            self._models[about.model] = Model(about, self._backend.device)
            self._tuner = Tuner(self._ways())
        if isinstance(message, Lookup):
            return self._look_up(message)
        self._claims.pop((about.model, message.digest or b""), None)
        answer = self._install(message) if isinstance(message, Install) else message.refusal
        if isinstance(answer, Refusal) and answer.is_lasting and message.digest:
            if len(self._refusals) >= _MOST_REFUSALS:
                self._refusals.clear()
            self._refusals[about.model, message.digest] = answer
        elif isinstance(answer, Refusal) and not message.digest:
            self._take_note(self._models[about.model], about.call, answer.reason)
        return answer

    def _look_up(self, message: Lookup) -> Ticket | Refusal | str:
        key = message.about.model, message.digest
        if key in self._plans:
            self._take_note(self._plans[key].model, message.about.call, "")
            return self._plans[key].ticket
        if key in self._refusals:
            return self._refusals[key]
        pid, since = self._claims.get(key, (0, 0.0))
        if pid and time.monotonic() - since < _LONGEST_CLAIM and linux.is_running(pid):
            return _plan.BUSY
        self._claims[key] = message.pid, time.monotonic()
        return _plan.YOURS

    def _install(self, message: Install) -> Ticket | Refusal:
        key, model = (message.about.model, message.digest), self._models[message.about.model]
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                oldest = sorted(self._plans, key=lambda each: self._plans[each].used_at)
                self._drop(oldest[: _MOST_PLANS // 4])
            try:
                self._plans[key] = self._prepare(model, message.plan)
            except Exception as error:
                self._backend.synchronize()  # which raises if the device can do no more
                cause = str(error.__cause__ or error).partition("\n")[0][:500]
                return Refusal(f"it fails on {self._backend.device} ({cause})")
        self._take_note(model, message.about.call, "")
        return self._plans[key].ticket

    def _prepare(self, model: Model, plan: _plan.Plan) -> PlanCall:
        """Run it on the device before any request does."""
        call = PlanCall(self._backend, model, plan, set(self._exchange.calls))
        self._exchange.calls[call.number] = call
        self._pipeline.add(call, call.most_rows)
        try:
            if self._backend.config.cuda_graphs:
                self._backend.warm(self._stages, [call], call.most_rows)
            elif self._is_on_gpu:
                for rows in 1, 2:
                    rehearse(self._stages[0], call, rows, 0)
                    self._backend.synchronize()
            self._backend.synchronize()
        except Exception:
            self._remove(call)
            raise
        call.used_at = time.monotonic_ns()
        return call

    def _remove(self, call: PlanCall) -> None:
        self._pipeline.remove(call)
        self._exchange.forget(call)

    def _drop(self, keys: list[_Key]) -> None:
        for key in keys:
            self._remove(self._plans.pop(key))
        if keys and self._plans and self._backend.config.cuda_graphs:
            # Graphs share their memory, so it is only given back when all are captured anew.
            self._backend.warm(self._stages, list[Call](self._plans.values()), 0)
            self._backend.synchronize()

    def _drop_freed_models(self) -> None:
        for identity, model in list(self._models.items()):
            if not model.status.is_held():
                self._drop([key for key in self._plans if key[0] == identity])
                del self._models[identity]

    def _take_note(self, model: Model, call: str, reason: str) -> None:
        """Note for `stats` why a call ran in an actor, or with no reason that it is served."""
        if (call, reason) in model.notes:
            return
        is_news = all(reason != known for _, known in model.notes)
        model.notes.add((call, reason))
        model.status.add_note([call, reason])
        if reason and is_news:
            level = logging.INFO if reason in _EXPECTED else logging.WARNING
            message = "shm_ring: %s() of a shared model runs unbatched in its actors, because %s"
            _logger.log(level, message, call, reason)

    def _ways(self) -> list[Way]:
        threads, cores = self._backend.config.threads, linux.usable_cores()
        ways = [Way(threads)]
        if any(model.may_run_in_actors for model in self._models.values()):
            ways.append(Way(threads, in_actors=True))
        if self._chooses_threads and cores > 1:
            ways.append(Way(max(cores // 2, 2)))
        return ways

    def _tune(self, now: float, calls: int) -> None:
        traces = sum(model.status.words[_status.TRACES] for model in self._models.values())
        self._tuner.observe(now, calls, traces)
        way = self._tuner.way
        if way.threads != torch.get_num_threads():
            torch.set_num_threads(way.threads)
        for model in self._models.values():
            runs_in_actors = way.in_actors and model.may_run_in_actors
            model.status.words[_status.RUN_IN_ACTORS] = runs_in_actors
            if runs_in_actors and self._tuner.is_settled:
                for call in [call for call, reason in model.notes if not reason]:
                    self._take_note(model, call, _FASTER_IN_ACTORS)

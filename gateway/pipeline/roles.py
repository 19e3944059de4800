"""The two pipelines. Checks, verification and quarantine run once, on the node."""

from functools import partial

from gateway.dialects.base import Generative
from gateway.dialects.lookups import GrammarCheck
from gateway.fleet.base import Fleet
from gateway.pipeline import admission, answering, grammar_route, replicas
from gateway.pipeline.failover import Failover
from gateway.pipeline.held_text import recover_held_text
from gateway.pipeline.job import Job
from gateway.pipeline.length import Length
from gateway.pipeline.pipeline import Pipeline, when
from gateway.pipeline.verification import verify
from gateway.policy import retry
from gateway.policy.blame import NoSuspects, Suspects
from gateway.preflight.checker import Checker


def node_pipeline(fleet: Fleet, checker: Checker, suspects: Suspects) -> Pipeline:
    failover = Failover(fleet, retry.NODE, suspects)
    length = Length(failover)
    finishers = [partial(recover_held_text, failover), partial(verify, checker)]
    answer = partial(answering.answer, failover, finishers)
    return Pipeline(
        [
            when(_checks_grammar, partial(grammar_route.report, fleet, failover, checker)),
            partial(admission.resolve, fleet, failover),
            admission.read,
            admission.refuse_closed,
            when(admission.is_constrained, partial(admission.check_constraints, failover, checker)),
            partial(replicas.wait_for_model, failover),
            replicas.patiently(replicas.choose, admission.prepare_body, length.count),
            length.learning(answer),
        ]
    )


def front_pipeline(fleet: Fleet) -> Pipeline:
    """Only a stream is followed here, so that it can be resumed on another node."""
    failover = Failover(fleet, retry.FRONT, NoSuspects())
    return Pipeline(
        [
            when(_checks_grammar, partial(grammar_route.name_a_model, fleet)),
            partial(admission.resolve, fleet, failover),
            admission.read,
            admission.keep_body,
            when(_streams, partial(answering.generate, failover, [])),
            partial(answering.forward, failover),
        ]
    )


def _checks_grammar(job: Job) -> bool:
    return isinstance(job.request.dialect, GrammarCheck)


def _streams(job: Job) -> bool:
    return job.send is not None and isinstance(job.request.dialect, Generative)

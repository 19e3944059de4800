"""The two pipelines. Checks, verification and quarantine run once, on the node."""

from functools import partial

from gateway.dialects.base import Generative
from gateway.dialects.lookups import GrammarCheck, InputTokens
from gateway.fleet.base import Fleet
from gateway.request import admission
from gateway.answer import answering
from gateway.request.leasing import caching
from gateway.request import grammar_route
from gateway.request.leasing import pausing
from gateway.request import replicas
from gateway.request.chores import Chores
from gateway.request.leasing.failover import Failover
from gateway.pipeline.fallback import WithFallbacks
from gateway.answer.repairs.final_answer import answer_in_schema
from gateway.answer.repairs.held_text import recover_held_text
from gateway.request.infill import InfillPrompts
from gateway.request.job import Job
from gateway.request.length import Length
from gateway.answer.naming import naming
from gateway.pipeline.pipeline import Pipeline, when
from gateway.answer.verification import verify
from gateway.answer.verification import verify_joined
from gateway.request.leasing import retry
from gateway.fleet.blame import NoSuspects
from gateway.fleet.blame import Suspects
from gateway.checks.checker import Checker
from gateway.promptcache.misses import Sketches


def node_pipeline(fleet: Fleet, checker: Checker, suspects: Suspects) -> Pipeline:
    failover = Failover(fleet, retry.NODE, suspects)
    chores, infills, sketches = Chores(), InfillPrompts(failover), Sketches()
    length, forward = Length(failover, chores), partial(answering.forward, failover)
    finishers: list[answering.Finisher] = [
        partial(answer_in_schema, checker),
        recover_held_text,
        partial(verify, checker),
        lambda generation: caching.explain(sketches, generation.job, generation.turn),
    ]
    generate = partial(answering.generate, failover, checker.grammars, finishers)
    accounted = failover.accounting.around
    return WithFallbacks(
        fleet,
        [
            when(_checks_grammar, partial(grammar_route.report, fleet, failover, checker)),
            partial(admission.resolve, fleet, failover),
            admission.read,
            admission.refuse_closed,
            caching.refuse_slot_actions,
            when(admission.is_constrained, partial(admission.check_constraints, failover, checker)),
            partial(replicas.wait_for_model, failover),
            replicas.patiently(
                replicas.choose, when(infills.is_needed, infills.build), admission.prepare_body, length.count
            ),
            when(_generates, pausing.reserve),
            when(_generates, accounted(naming(length.learning(generate)))),
            when(_counts, length.report),
            accounted(naming(length.learning(lambda job: chores.run(job, job.body, partial(forward, job))))),
        ],
    )


def front_pipeline(fleet: Fleet, checker: Checker) -> Pipeline:
    """Only a stream is followed here, so that it can be resumed on another node."""
    failover = Failover(fleet, retry.FRONT, NoSuspects())
    finishers = [partial(verify_joined, checker)]
    generate = partial(answering.generate, failover, checker.grammars, finishers)
    accounted = failover.accounting.around
    return WithFallbacks(
        fleet,
        [
            when(_checks_grammar, partial(grammar_route.name_a_model, fleet)),
            partial(admission.resolve, fleet, failover),
            admission.read,
            admission.keep_body,
            caching.name_conversation,
            when(_streams, accounted(naming(generate))),
            accounted(naming(partial(answering.forward, failover))),
        ],
    )


def _checks_grammar(job: Job) -> bool:
    return isinstance(job.request.dialect, GrammarCheck)


def _counts(job: Job) -> bool:
    return isinstance(job.request.dialect, InputTokens)


def _generates(job: Job) -> bool:
    return isinstance(job.request.dialect, Generative)


def _streams(job: Job) -> bool:
    return job.send is not None

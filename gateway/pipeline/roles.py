"""The two pipelines. Checks, verification and quarantine run once, on the node."""

from functools import partial

from gateway.dialects.base import Generative
from gateway.dialects.lookups import GrammarCheck, InputTokens
from gateway.fleet.base import Fleet
from gateway.pipeline import admission, answering, caching, grammar_route, pausing, replicas
from gateway.pipeline.chores import Chores
from gateway.pipeline.failover import Failover
from gateway.pipeline.fallback import WithFallbacks
from gateway.pipeline.final_answer import answer_in_schema
from gateway.pipeline.held_text import recover_held_text
from gateway.pipeline.infill import InfillPrompts
from gateway.pipeline.job import Job
from gateway.pipeline.length import Length
from gateway.pipeline.naming import naming
from gateway.pipeline.pipeline import Pipeline, when
from gateway.pipeline.verification import verify, verify_joined
from gateway.policy import retry
from gateway.policy.blame import NoSuspects, Suspects
from gateway.preflight.checker import Checker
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

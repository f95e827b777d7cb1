"""The audit: measure every model, set it beside retraining, and give it a verdict."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

from fl_unlearn.audit.budget import Budget, budget
from fl_unlearn.audit.case import REFERENCE, AuditCase
from fl_unlearn.audit.caveats import caveats
from fl_unlearn.audit.findings import Findings, Gap
from fl_unlearn.audit.measures.answers import measure_answers
from fl_unlearn.audit.measures.models import measure_models
from fl_unlearn.audit.measures.relearning import relearning, revival
from fl_unlearn.audit.measures.results import Key, ModelResults
from fl_unlearn.audit.measures.secret import measure_secret
from fl_unlearn.audit.measures.sets import AuditSets, SampleKind, draw_sets
from fl_unlearn.audit.retraining import in_batches, retrain_again
from fl_unlearn.audit.ulira.attack import deep_audit
from fl_unlearn.audit.verdicts.choice import rule_for
from fl_unlearn.audit.verdicts.criteria import CRITERIA
from fl_unlearn.audit.verdicts.rule import VerdictRule
from fl_unlearn.data.request import Request
from fl_unlearn.events import Finished, Progress
from fl_unlearn.federation.runtime import Runtime
from fl_unlearn.federation.state import FederationState
from fl_unlearn.federation.stopwatch import Stopwatch
from fl_unlearn.tensors import Weights

_LOGGED = {"test_accuracy", "test_loss", "test_perplexity", "attack_success"}
"""Every model has these already, from all of the test set."""
_WITH_INTERVALS = ("attack_success", "forgotten_classes_accuracy", "mia_auc")
"""Where there is no retraining, these are the best evidence."""


def audit(
    state: FederationState, request: Request, erased: Mapping[str, Weights], runtime: Runtime
) -> Findings:
    """The findings on the `erased` models and on `state`'s own, as JSON. Every rank must call it."""
    phase = runtime.phase("audit", state.version + 1, state.initial)
    findings = _findings(AuditCase(state, request, dict(erased), runtime, phase))
    phase.listener(Finished(phase.name, phase.stopwatch.seconds))
    return findings


def _findings(case: AuditCase) -> Findings:
    watch, settings = Stopwatch(), case.training.settings.audit
    has_seed = case.training.rounds and not case.training.is_closed_form
    seeds = range(1, settings.retrainings if REFERENCE in case.models and has_seed else 0)
    retrainings = in_batches(case, partial(retrain_again, case), seeds)
    reseeded = {f"{REFERENCE}/{number}": weights for number, weights in enumerate(retrainings, start=1)}
    retraining_seconds, watch = watch.seconds, Stopwatch()

    case.phase.listener(Progress(case.phase.name, 0, 3))
    allowed = budget(case)
    sets = draw_sets(case, allowed.samples)
    results = measure_models(case, sets, case.models | reseeded)
    measure_secret(case, case.models | reseeded, results)
    measure_answers(case, sets, allowed.questions, results)
    case.phase.listener(Progress(case.phase.name, 1, 3))
    curves = _add_revival(case, sets, allowed, results)
    case.phase.listener(Progress(case.phase.name, 2, 3))
    _add_relearning(case, sets, allowed, results)
    case.phase.listener(Progress(case.phase.name, 3, 3))
    seconds = watch.seconds
    deep = deep_audit(case, sets, case.models | reseeded, results)

    if not case.holds_backdoor:
        for found in results.values():
            _set_backdoor_aside(found, case.backdoor_request)
    others = [results.pop(name) for name in reseeded]
    original, retrained = results[case.before], results.get(REFERENCE)
    rule = rule_for(case, sets, allowed, results, others)
    return {
        "models": {name: _entry(found, rule) for name, found in results.items()},
        "noise": _noise(retrained, others) if retrained and others else {},
        "evidence": list(
            dict.fromkeys(CRITERIA[k.metric].reported_as or k.metric for k in rule.leakage.evidence)
        ),
        "influence": _gap(rule, sets) if retrained else None,
        "roc": {name: found.membership.curve() for name, found in results.items() if found.membership},
        "membership_on": ("canaries" if sets.has_canaries else "forgotten data")
        if original.membership
        else None,
        "revival": curves,
        "limits": caveats(case, allowed, sets, rule, deep),
        "deep": deep,
        "retrainings": len(others) + bool(retrained),
        "seconds": seconds,
        "retraining_seconds": retraining_seconds,
    }


def _add_revival(
    case: AuditCase, sets: AuditSets, allowed: Budget, results: Mapping[str, ModelResults]
) -> dict[str, list[float]]:
    if not (sets.held_out and case.runtime.data.triggered and allowed.revival_rounds):
        return {}
    triggered = case.runtime.data.triggered.draw(
        min(allowed.samples, 1000), case.training.key("audit", "revival")
    )
    curves = {}
    for name, weights in case.models.items():
        curve = revival(case, weights, triggered, allowed.revival_rounds)
        results[name].metrics["revival"] = max(curve, key=lambda metric: metric.value)
        curves[name] = [metric.value for metric in curve]
    return curves


def _add_relearning(
    case: AuditCase, sets: AuditSets, allowed: Budget, results: Mapping[str, ModelResults]
) -> None:
    if not (sets.forgotten and REFERENCE in case.models and allowed.relearning_steps):
        return
    few = sets.forgotten.samples.draw(min(256, -(-allowed.samples // 4)), case.training.key("audit", "few"))
    needed = relearning(case, case.models, few, REFERENCE, allowed.relearning_steps)
    for name, steps in needed.items():
        figures = results[name].figures
        if steps is None:
            figures["relearn_steps_above"] = allowed.relearning_steps
            continue
        figures["relearn_steps"] = steps
        if usual := needed[REFERENCE]:
            figures["relearn_ratio"] = steps / usual


def _set_backdoor_aside(found: ModelResults, request: int | None) -> None:
    """A backdoor that this request does not erase counts only if an earlier one did."""
    estimates = {
        name: found.metrics.pop(name) for name in ("attack_success", "revival") if name in found.metrics
    }
    found.figures |= {name: estimate.value for name, estimate in estimates.items()}
    if request and estimates:
        key = Key("earlier_attack_success", f"the backdoor (erased by request {request})")
        found.details[key] = estimates["attack_success"]


def _entry(found: ModelResults, rule: VerdictRule) -> dict[str, Any]:
    figures = {name: value for name, value in found.values.items() if name not in _LOGGED}
    intervals, trace = {}, rule.leakage.traces.get(Key("advantage"))
    if trace and trace.is_visible:
        intervals["influence_left"] = trace.left(found.details[Key("advantage")])
        figures["influence_left"] = intervals["influence_left"].value
    if not rule.leakage.baselines.retrained:
        intervals = {
            name: found.metrics[name].rate_interval() for name in _WITH_INTERVALS if name in found.metrics
        }
    for name, interval in intervals.items():
        figures |= {f"{name}_low": interval.low, f"{name}_high": interval.high}
    verdict, reason = rule(found)
    return figures | {"verdict": verdict, "reason": reason}


def _gap(rule: VerdictRule, sets: AuditSets) -> Gap | None:
    if not (sets.held_out and (trace := rule.leakage.traces.get(Key("advantage")))):
        return None
    return {
        "gap": trace.gap.value,
        "standard_error": trace.error(trace.gap),
        "unseen": "the target's own" if SampleKind.OWN in sets.held_out.kinds else "matched by class",
    }


def _noise(retrained: ModelResults, others: list[ModelResults]) -> dict[str, float]:
    """The root mean square of the other retrainings' differences from the first."""
    values = [other.values for other in others]
    return {
        name: math.sqrt(fmean((other[name] - value) ** 2 for other in values))
        for name, value in retrained.values.items()
        if all(name in other for other in values)
    }

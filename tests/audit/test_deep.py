from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm

from fl_unlearn.audit import retraining
from fl_unlearn.audit.auditor import audit
from fl_unlearn.audit.case import AuditCase
from fl_unlearn.audit.measures.membership import attack
from fl_unlearn.audit.ulira import shadows
from fl_unlearn.audit.ulira.likelihood import held_out_ratios, rates_on_model, rates_over_shadows
from fl_unlearn.errors import InputError
from fl_unlearn.events import Progress
from fl_unlearn.unlearning.unlearn import unlearn
from tests.audit.memorising import FIRST, memorising
from tests.kit import SERVED_ONCE, assert_identical, trained


@pytest.mark.parametrize("shift", [0, 2])
def test_gaussians_with_a_known_shift_give_the_known_rates(shift):
    # Samples differ far more than membership moves them, and it moves half of them down.
    random = np.random.default_rng(0)
    half = random.random((32, 100)) < 0.5
    members = np.stack([half, ~half], axis=1).reshape(64, 100)
    margins = 30 * random.normal(size=100) + shift * members * random.choice([-1, 1], 100)
    margins += random.normal(size=members.shape)
    ratios = held_out_ratios(margins, members)
    assert attack(margins[members], margins[~members]).auc.value == pytest.approx(0.5, abs=0.02)
    assert attack(ratios[members], ratios[~members]).auc.value == pytest.approx(
        norm.cdf(shift / 2**0.5), abs=0.03
    )
    for rate in rates_over_shadows(ratios, members, 0)[1:]:
        best = norm.cdf(shift + norm.ppf(rate["fpr"]))  # of an attacker who knows the Gaussians
        assert rate["low"] <= rate["tpr"] <= rate["high"] < rate["low"] + 0.25
        assert 0.8 * best <= rate["high"]
        assert rate["low"] <= best


def test_an_attack_that_finds_nothing_still_has_an_interval():
    first, _ = rates_on_model(np.zeros(50), np.zeros(50), np.arange(100.0))
    assert (first["fpr"], first["tpr"], first["low"]) == (0.01, 0, 0)
    assert first["high"] == pytest.approx(1 - 0.025 ** (1 / 50))


def test_it_exposes_a_method_that_does_nothing_and_resumes_after_an_interruption():
    runtime = memorising(
        audit__shadows=8, audit__retrainings=1, recovery__rounds=0, train__checkpoint_seconds=0
    )
    state = trained(runtime)
    models = {"retrain": unlearn(state, FIRST, "retrain", runtime).weights, "finetune": state.weights}
    begun = []

    def listener(event):
        if isinstance(event, Progress) and event.phase == "audit/shadows":
            begun.append(event.step)
            if begun == [0, 1, 2]:
                raise KeyboardInterrupt

    whole = audit(state, FIRST, models, runtime)["deep"]["models"]
    assert whole["finetune"]["auc"] > 0.9
    assert all(rate["low"] > 3 * rate["fpr"] for rate in whole["finetune"]["over_shadows"]["tpr"])
    assert whole["retrain"]["auc"] == pytest.approx(0.5, abs=0.15)
    runtime.engine.listener, runtime = listener, replace(runtime, resumable=True)
    with pytest.raises(KeyboardInterrupt):
        audit(state, FIRST, models, runtime)
    assert audit(state, FIRST, models, runtime)["deep"]["models"] == whole
    assert begun == [0, 1, 2, *range(2, 9)]


def test_shadows_keep_the_history_that_an_exact_method_needs_and_find_nothing():
    runtime = memorising(audit__shadows=8, train__history=["checkpoints"], train__rounds=4)
    state = trained(runtime)
    found = audit(state, FIRST, {"fats": unlearn(state, FIRST, "fats", runtime).weights}, runtime)["deep"][
        "models"
    ]
    assert found["original"]["over_shadows"]["auc"] > 0.75
    assert found["fats"]["over_shadows"]["auc"] == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("served", [(), SERVED_ONCE], ids=["first request", "after an approximate erasure"])
def test_a_shadow_with_the_real_data_and_seed_is_erased_as_the_real_federation_was(served, monkeypatch):
    monkeypatch.setattr(shadows, "reseeded", lambda training, *parts: training)
    runtime = memorising(train__history=["updates"], train__rounds=3)
    state = replace(trained(runtime), served=served)
    case = AuditCase(state, FIRST, {}, runtime, runtime.phase("audit", state.version + 1, state.initial))
    methods = {name: name for name in ("upga", "uls", "negation")}
    found = shadows.shadow_models(case, shadows.train_shadow(case, case.target, 0, methods), methods)
    for name in methods:
        assert not torch.equal(found[name]["0.weight"], state.weights["0.weight"])
        assert_identical(found[name], unlearn(state, FIRST, name, runtime).weights)


def test_shadows_and_retrainings_that_train_together_find_what_they_do_alone(monkeypatch):
    runtime = memorising(audit__shadows=8, audit__retrainings=3, train__rounds=3)
    state, widths, together = trained(runtime), [], runtime.engine.together
    monkeypatch.setattr(
        runtime.engine, "together", lambda tasks: widths.append(len(tasks)) or together(tasks)
    )
    models, found = {"retrain": unlearn(state, FIRST, "retrain", runtime).weights}, []
    for most in (5, 1):
        monkeypatch.setattr(retraining, "MOST_TOGETHER", most)
        findings = audit(state, FIRST, models, runtime)
        found.append(
            findings["noise"] | {"auc": findings["deep"]["models"]["original"]["over_shadows"]["auc"]}
        )
    assert widths == [2, 5, 3] + [1] * 10
    assert found[0] == pytest.approx(found[1], abs=1e-3)


def test_too_few_shadows_are_refused():
    with pytest.raises(InputError, match="at least 8"):
        memorising(audit__shadows=3)

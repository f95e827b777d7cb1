"""Tasks whose outputs are logits: a class for each sample, or a token for each position of a sequence."""

import math
from statistics import fmean
from typing import ClassVar

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, multiclass_accuracy, multiclass_recall

from fl_unlearn.data.batches import Inputs
from fl_unlearn.tasks.losses import as_classes, is_built_in, mask_padding
from fl_unlearn.tasks.task import HUGE, Outputs, Task, TaskKind
from fl_unlearn.tensors import Tensors

MOST_CLASSES = {"auroc": 20, "balanced_accuracy": 1000}
"""Beyond these, a figure would cost more than the evaluation's forward passes."""


class Classification(Task):
    """Outputs give a class for each label, as the loss reads them. Padding counts in no figure."""

    kind: ClassVar[TaskKind] = "classification"

    def scores(self, output: Tensor, y: Tensor) -> Tensors:
        """For each label that counts: the `label`, the `prediction`, its `log_loss` and its share of `loss`.

        A sample with one label, of few classes, also has its `logits`.
        """
        scores = self.label_scores(*as_classes(self.criterion, output, y))
        if self._is_log_loss:
            return scores
        offset = self.mean_loss(output, y).float() - scores["log_loss"].mean()
        return scores | {"loss": scores["log_loss"] + offset}

    def label_scores(self, logits: Tensor, labels: Tensor) -> Tensors:
        """`scores` from logits and indices, with the cross-entropy as the loss."""
        logits, labels = logits.flatten(0, -2).float(), labels.flatten()
        loss = -logits.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        scores = {"label": labels, "prediction": logits.argmax(-1), "loss": loss, "log_loss": loss}
        if self.kind == "classification" and logits.shape[1] <= MOST_CLASSES["auroc"]:
            scores["logits"] = logits
        counted = (labels >= 0).nonzero()[:, 0]
        return {name: values.index_select(0, counted) for name, values in scores.items()}

    def metrics(self, scores: Tensors) -> dict[str, float]:
        if not len(scores["label"]):
            return {}
        pairs = scores["prediction"], scores["label"]
        accuracy = multiclass_accuracy(*pairs, average="micro", validate_args=False)
        by_class = _class_means(scores) if self.kind == "classification" else {}
        return {"accuracy": accuracy.item()} | by_class | super().metrics(scores)

    def totals(self, output: Tensor, y: Tensor) -> Tensors:
        """Sums over the labels: `loss`, `correct`, and for each class its `counts` and `probabilities`."""
        logits, labels = as_classes(self.criterion, output, y)
        scores = self.label_scores(logits, labels)
        labels, losses = scores["label"], scores["log_loss"].double()
        by_label = losses.new_zeros(logits.shape[-1])
        return {
            "loss": self.mean_loss(output, y).double() * len(labels),
            "correct": (scores["prediction"] == labels).sum().double(),
            "cross_entropy": losses.sum(),
            "probabilities": by_label.index_add(0, labels, (-losses).exp()),
            "counts": by_label.index_add(0, labels, torch.ones_like(losses)),
        }

    def sample_scores(
        self, output: Tensor, y: Tensor, reference: Tensor | None = None, companions: Outputs | None = None
    ) -> Tensors:
        """Adds `log_loss`, `correct` and, given a `reference` output, `kl` and `agrees`.

        A sequence has the mean over its tokens. A sample with one label also has that `label`.
        """
        logits, labels = as_classes(self.criterion, output, y)
        labels = labels.reshape(len(y), -1)  # [batch, tokens]
        log_p, index = _log_probabilities(logits), labels.clamp_min(0).unsqueeze(-1)
        prediction, counted = log_p.argmax(-1), labels >= 0
        by_token = {"log_loss": -log_p.gather(-1, index).squeeze(-1), "correct": prediction == labels}
        if reference is not None:
            log_q = _log_probabilities(self.form.logits(reference))
            by_token["agrees"] = prediction == log_q.argmax(-1)
            by_token["kl"] = (log_q - log_p).mul_(log_q.exp_()).sum(-1).clamp_min(0)
        tokens = counted.sum(1)
        scores = {name: (values * counted).sum(1) / tokens.clamp_min(1) for name, values in by_token.items()}
        log_loss = scores["log_loss"]
        scores |= {"loss": self._sample_losses(output, y, log_loss, tokens)}
        if self.kind == "language" or labels.shape[1] > 1:
            return scores | {"margin": -log_loss}
        # log(p / (1 − p)) orders samples as the loss does, but still tells them apart where p rounds to 1.
        log_others = log_p.scatter(-1, index, -torch.inf).logsumexp(-1).squeeze(1)
        return scores | {"margin": -log_loss - log_others, "label": labels.squeeze(1)}

    def counted(self, output: Tensor, y: Tensor) -> Tensor:
        rows = mask_padding(self.criterion, output, y) >= 0
        if self.form.layout == "binary":
            return rows.view(output.shape)
        return rows.unsqueeze(1 if self.form.layout == "classes first" else -1).expand(output.shape)

    @property
    def _is_log_loss(self) -> bool:
        return is_built_in(self.criterion) and self.form.link == "identity"

    def _sample_losses(self, output: Tensor, y: Tensor, log_loss: Tensor, tokens: Tensor) -> Tensor:
        """Where the loss has no parts, the cross-entropy's are moved so that their mean is the loss."""
        if self._is_log_loss:
            return log_loss
        if not self.form.is_joint and not self.has_own_loss:
            return self._each(output, y).float()
        mean = (log_loss * tokens).sum() / tokens.sum().clamp_min(1)
        return log_loss + (self.mean_loss(output, y).nan_to_num(HUGE) - mean) * (tokens > 0)


class LanguageModelling(Classification):
    """A label for each position of a sequence."""

    kind = "language"

    def metrics(self, scores: Tensors) -> dict[str, float]:
        metrics = super().metrics(scores)
        return metrics and metrics | {"perplexity": perplexity(scores["log_loss"].mean().item())}

    def real_tokens(self, x: Tensor | Inputs, y: Tensor) -> Tensor | None:
        """If the input does not tell them, they end at the last label that counts."""
        if (told := super().real_tokens(x, y)) is not None or y.dim() != 2:
            return told
        form, counted = self.form, self.form.labels(y) >= 0
        if form.outputs:
            blank = torch.zeros((), device=y.device).expand(*y.shape, form.outputs)
            blank = blank.movedim(-1, 1) if form.layout == "classes first" else blank
            counted = mask_padding(self.criterion, blank, y) >= 0
        return counted.flip(1).cumsum(1).flip(1) > 0


def perplexity(loss: float) -> float:
    """The exponential of a mean cross-entropy, capped so that a diverged model's stays finite."""
    return math.exp(min(loss, 80))


def _class_means(scores: Tensors) -> dict[str, float]:
    """Recall and one-against-rest AUROC, as means over the classes that occur. Both need two."""
    predictions, labels = scores["prediction"].cpu(), scores["label"].cpu()
    present, figures = labels.unique(), dict[str, float]()
    if len(present) < 2:
        return figures
    if (count := int(torch.maximum(predictions, labels).max()) + 1) <= MOST_CLASSES["balanced_accuracy"]:
        recalls = multiclass_recall(predictions, labels, count, average="none", validate_args=False)
        figures["balanced_accuracy"] = recalls[present].mean().item()
    if "logits" in scores and (logits := scores["logits"].cpu().double()).isfinite().all():
        figures["auroc"] = fmean(_auroc(logits, labels, label) for label in present.tolist())
    return figures


def _auroc(logits: Tensor, labels: Tensor, label: int) -> float:
    # Probabilities round to 1, and torchmetrics squashes log-odds into them, so it gets the log-odds' ranks.
    log_odds = logits[:, label] - logits.index_fill(1, torch.tensor(label), -torch.inf).logsumexp(1)
    ranks = log_odds.unique(return_inverse=True)[1].double() / len(labels)
    return binary_auroc(ranks, (labels == label).long(), validate_args=False).item()


def _log_probabilities(logits: Tensor) -> Tensor:
    """Finite log-probabilities, [batch, tokens, classes]. A classifier has one token."""
    finite = logits.float().nan_to_num(0, HUGE, -HUGE)
    return finite.reshape(len(logits), -1, logits.shape[-1]).log_softmax(-1)

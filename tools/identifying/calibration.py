"""Who may stand in for strangers, and the threshold that their cosines with a gallery give."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from data import DamagedImages, Identities, Labelled
from data.identities import compare, groups_of, loosely, own_names
from data.reading import READING
from data.sets import Names
from tools.loading.model import Model
from tools.loading.run import held_out_set
from utils.errors import UserError
from utils.evaluation.open_set import strangers_needed, threshold_at
from utils.messages import listed, note, warn

from .enrolled import Enrolled
from .rows import Rows

GIVEN, HELD_OUT, OWN = "the given strangers", "the run's held-out identities", "the gallery's own identities"
MOST_OWN = 50_000  # images, or 100 times those that the rate needs if that is more; each searches the whole gallery
FEW = 10  # images above the threshold, or identities; with fewer, chance has a large part in it
RESAMPLES = 4000
_ROUNDING = 1e-4  # by which two searches' cosines may differ
_ENROLLED, _TRAINED = "are enrolled", "were trained on"
_NAMESAKES, _TWINS = "have the name or number of one that was trained on", "are one identity with another"
_NONE_HELD_OUT = "the model has no held-out identities"
_UNKNOWN = f"the model does not say whether it was trained on {OWN}"


class Threshold(NamedTuple):
    cosine: float
    basis: str  # where it comes from, in words
    fpir_range: list[float] | None = None  # the least and the most that the real rate is likely to be


class _Choice(NamedTuple):
    source: str
    data: Labelled
    left_out: dict[str, np.ndarray]  # by the reason, [C] which identities
    doubtful: np.ndarray | None = None  # [C] which have only the number of an enrolled one
    why_not_held_out: str = ""  # if the gallery's own identities serve instead

    def usable(self) -> np.ndarray:
        """The indices of the images whose identities are not left out."""
        return np.flatnonzero(~np.any(list(self.left_out.values()), axis=0)[self.data.labels])

    def without(self) -> str:
        """A phrase that counts the identities which are left out, or ""."""
        parts = [
            f"the {which.sum():,} that {reason} (such as {str(self.data.class_names[int(which.argmax())])!r})"
            for reason, which in self.left_out.items()
            if which.any()
        ]
        return f" without {' and '.join(parts)}" if parts else ""


@dataclass
class Calibration:
    """Works out a gallery's threshold. It keeps the strangers' vectors and cosines, to follow the gallery's changes."""

    model: Model
    fpir: float | None = None
    unseen: bool = False  # the user says that training never saw these identities, whatever their names suggest
    are_given: bool = False  # otherwise the strangers are the held-out identities
    strangers: Labelled | Rows | None = field(default=None, repr=False)  # Rows once they are embedded

    def forget(self, removed: Identities) -> None:
        """Takes them from the strangers. Held-out ones are embedded now, or a later program would read them anew."""
        if isinstance(data := self._strangers(), str):
            return
        stays = ~np.any(compare(data, [removed]), axis=0)[data.labels]
        if isinstance(self.strangers, Rows):
            self.strangers = self.strangers.chosen(stays)
        elif not stays.all():
            self._embed(data, np.flatnonzero(stays))

    def follow(self, before: Enrolled, after: Enrolled, changed: Rows) -> None:
        """Updates the cosines that are known, by a search of only the rows that were added or removed."""
        for strangers in (after.rows, self.strangers):
            if not isinstance(strangers, Rows) or not len(known := np.flatnonzero(~np.isnan(strangers.cosines))):
                continue
            if before.has_sound_sightings != after.has_sound_sightings:
                strangers.cosines.fill(np.nan)
                continue
            part, best = Enrolled(changed, after.devices), strangers.cosines[known]
            cosines = part.nearest(strangers, known, strangers is after.rows, after.has_sound_sightings).cosines
            if len(after.rows) > len(before.rows):
                strangers.cosines[known] = np.maximum(best, cosines)
            else:  # whoever has lost its nearest image must search again
                strangers.cosines[known[cosines > best - _ROUNDING]] = np.nan

    def threshold(self, enrolled: Enrolled) -> Threshold:
        """The cosine that at most `fpir` of the strangers pass."""
        assert self.fpir is not None
        gallery = enrolled.labelled()
        choice = self.choose(gallery)
        self._print_caveats(choice)
        if choice.source != OWN and isinstance(self.strangers, Labelled):
            self._embed(choice.data, choice.usable())
            choice = self.choose(gallery)  # without the damaged images
        indices, needed = choice.usable(), strangers_needed(self.fpir)
        is_own = choice.source == OWN
        strangers = enrolled.rows if is_own else self.strangers
        assert isinstance(strangers, Rows)
        if is_own:
            indices = _sample(strangers, indices, max(MOST_OWN, 100 * needed))
        if not enrolled.has_sound_sightings and enrolled.shares_a_sighting(strangers.sightings):
            cause = "a sighting shows most identities, as if each identity numbered its sightings from 1"
            note(f"{cause}, so the threshold takes none into account")
        nearest_to = partial(enrolled.nearest, strangers, are_own=is_own, by_sighting=enrolled.has_sound_sightings)
        if len(new := indices[np.isnan(strangers.cosines[indices])]):
            strangers.cosines[new] = nearest_to(new).cosines
        cosines = strangers.cosines[indices]

        sample, identities = f"{len(indices):,} images of {choice.source}", len(np.unique(choice.data.labels[indices]))
        if len(indices) < FEW * needed or identities < FEW:
            few = sample if identities >= FEW else f"{identities} identities"
            warn(
                f"the threshold rests on only {few}, so the real share of strangers who get a name may be far "
                f"from --fpir; give {FEW * needed:,} images of many identities as --strangers"
            )
        threshold, first = threshold_at(torch.from_numpy(cosines), self.fpir), indices[[cosines.argmax()]]
        nearest = (
            f"the nearest stranger is {choice.data.images.name(int(first[0]))}, with a cosine of "
            f"{cosines.max():.4f} to {enrolled.names[nearest_to(first).labels[0]]!r}"
        )
        if doubt := _why_too_high(threshold, enrolled.rows, enrolled.labels):
            cause = "either the model is weak here, or some strangers are enrolled under other names"
            warn(f"{doubt}, so {cause}; {nearest}; if that is one identity, pass --strangers without it")
        low, high = likely_range(cosines > threshold, choice.data.labels[indices])
        estimate = (
            f"it is set for {100 * self.fpir:g}% on {sample}, which show {identities:,} identities, so the real share "
            f"of strangers who get a name is likely from {100 * low:.2g}% to {100 * high:.3g}%"
        )
        return Threshold(threshold, f"{estimate}; {nearest}", [low, high])

    def choose(self, gallery: Labelled) -> _Choice:
        """The first source with enough strangers. It embeds nothing, so a refusal comes before that long work."""
        assert self.fpir is not None
        needed, shortfalls, hint, most = strangers_needed(self.fpir), list[str](), "", 0
        for source in (GIVEN,) if self.are_given else (HELD_OUT, OWN):
            choice = self._own(gallery) if source == OWN else self._others(source, gallery)
            if isinstance(choice, str):
                shortfalls.append(choice)
            elif len(choice.usable()) >= needed:
                return choice._replace(why_not_held_out=shortfalls[0]) if source == OWN else choice
            else:
                shortfalls.append(f"{source} have {len(choice.usable()):,}{choice.without()}")
                most = max(most, len(choice.usable()))
            if choice == _UNKNOWN:
                hint = "; or use its run as --checkpoint; or, if training never saw those individuals, pass --unseen"
            elif isinstance(choice, _Choice) and np.any(choice.left_out.get(_NAMESAKES, False)):
                hint = "; if training never saw those individuals, pass --unseen"
        higher = f"raise --fpir to {math.ceil(1000 / most) / 1000:g}, " if most > 1 else ""
        raise UserError(
            f"--fpir {self.fpir:g} needs at least {needed:,} images of strangers, but {', and '.join(shortfalls)}: "
            f"pass that many as --strangers, {higher}or set --threshold by hand{hint}"
        )

    def _strangers(self) -> Labelled | str:
        """The given or held-out ones, or a phrase for why there are none."""
        if self.strangers is None:
            run = self.model.run
            if not (run and run.hold_out and run.data_paths):
                return _NONE_HELD_OUT
            if lost := [path for path in run.data_paths if not Path(path).exists()]:
                return f"{HELD_OUT} were in {lost[0]}, which is gone"
            try:
                held_out = held_out_set(Path(self.model.checkpoint), run, run.data_paths)
            except UserError:
                return f"{HELD_OUT} are no longer in {' and '.join(run.data_paths)}"
            held_out.class_names = Names.pack(own_names(held_out.class_names, held_out.set_names))
            self.strangers = held_out
        return self.strangers.labelled() if isinstance(self.strangers, Rows) else self.strangers

    def _others(self, source: str, gallery: Labelled) -> _Choice | str:
        """Those strangers, without enrolled and trained ones."""
        if isinstance(data := self._strangers(), str):
            return data
        shared_names = READING.get().shared_names if source == GIVEN else "same"  # other sets share numbers by chance
        by_image, by_name, doubtful = compare(data, [Identities.of(gallery)], shared_names)
        if source == HELD_OUT:
            return _Choice(source, data, {_ENROLLED: by_image | by_name})
        trained = self._trained_on(data)
        is_unseen = ~(trained[_TRAINED] | trained[_NAMESAKES])
        return _Choice(source, data, {_ENROLLED: (by_image | by_name) & is_unseen} | trained, doubtful & is_unseen)

    def _own(self, gallery: Labelled) -> _Choice | str:
        """The gallery's own identities as strangers to each other; or a phrase for why they can't serve."""
        if len(gallery.class_names) < 2:
            return "the gallery has only one identity"
        if not self._knows_trained_identities():
            return _UNKNOWN
        trained, groups = self._trained_on(gallery), groups_of(gallery, loosely(gallery.class_names))
        twins = (np.bincount(groups)[groups] > 1) & ~(trained[_TRAINED] | trained[_NAMESAKES])
        return _Choice(OWN, gallery, trained | {_TWINS: twins})

    def _trained_on(self, data: Labelled) -> dict[str, np.ndarray]:
        by_image, by_name, in_doubt = compare(data, self.model.trained, "apart" if self.unseen else None)
        return {_TRAINED: by_image, _NAMESAKES: by_name | in_doubt}

    def _knows_trained_identities(self) -> bool:
        return self.unseen or any(len(each.names.text) for each in self.model.trained)

    def _print_caveats(self, choice: _Choice) -> None:
        if choice.source == OWN and self.strangers is None and choice.why_not_held_out != _NONE_HELD_OUT:
            note(f"{choice.why_not_held_out}, so {OWN} are the strangers; to use others, pass them as --strangers")
        if without := choice.without():
            note(f"the threshold comes from {choice.source},{without}")
        if choice.source == GIVEN and not self._knows_trained_identities():
            cause = f"the model does not say whether it was trained on {GIVEN}, which would make the threshold too low"
            warn(f"{cause}: if it was, give other --strangers, and if it was not, pass --unseen")
        if choice.doubtful is not None and choice.doubtful.any():
            cause = f"{choice.doubtful.sum():,} of {GIVEN} have the number of an enrolled identity"
            warn(f"{cause}, but none of its images, so they are taken for others; if not, pass --shared_names same")

    def _embed(self, data: Labelled, indices: np.ndarray) -> None:
        found = self.model.embed_set(data.images, data.columns, DamagedImages("used as strangers"), indices)
        if found.passed_over:
            photos = [data.images.name(index) for index in found.passed_over]
            note(f"these strangers' photos show no face, and are passed over: {listed(photos, 5)}")
        self.strangers = Rows.of(found, data)


def _sample(rows: Rows, indices: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the indices, by their checksums, so that a change to the gallery hardly changes the sample."""
    last_digits = rows.vectors[indices, 0].view(np.int32).astype(np.int64) << 48
    keys = np.where(rows.content[indices] == 0, last_digits, rows.content[indices])
    return np.sort(indices[np.argsort(keys, kind="stable")[:count]])


def likely_range(passes: np.ndarray, identities: np.ndarray) -> tuple[float, float]:
    """The range, at nine chances in ten, of the share of all strangers' images that pass, if `passes` [N] of these do.

    One identity's images pass together, so whole identities are resampled, with random weights. One more stands for
    those that the sample has missed: at the low end none of its images passes, and at the high end all do.
    """
    sizes, passing = np.bincount(identities), np.bincount(identities, passes)
    (sizes, passing), counts = np.unique(np.stack([sizes, passing])[:, sizes > 0], axis=1, return_counts=True)
    draw = np.random.default_rng(0)
    weights = draw.gamma(counts, size=(RESAMPLES, len(counts)))  # the sum for all the identities that are alike
    missed = draw.exponential(len(passes) / counts.sum(), RESAMPLES)
    named, total = weights @ passing, weights @ sizes + missed
    return float(np.quantile(named / total, 0.05)), float(np.quantile((named + missed) / total, 0.95))


def _why_too_high(threshold: float, rows: Rows, labels: np.ndarray) -> str:
    """A phrase for why the threshold seems too high, or "". One image of each identity serves as a query."""
    if threshold >= 1:
        return "the threshold is 1, which no query passes"
    counts = np.bincount(labels)
    several, ends = np.flatnonzero(counts > 1), counts.cumsum()
    are_named = []
    for each in several[:: 1 + len(several) // 2000]:
        first, others = ends[each] - counts[each], np.arange(ends[each] - counts[each] + 1, ends[each])
        if len(others := others[rows.sightings[others] != (rows.sightings[first] or None)]):
            are_named.append((rows.vectors[others] @ rows.vectors[first]).max() > threshold)
    if not are_named or np.mean(are_named) >= 1 / 3:
        return ""
    return f"only {np.mean(are_named):.0%} of the enrolled identities pass the threshold with one of their own images"

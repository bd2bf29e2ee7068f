"""The files that a split's path stands for."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from onav.jobs.outputs import command_that_wrote
from onav.spec.episode_rules import EpisodeChoice
from onav.support.errors import OnavError
from onav.support.files import inside
from onav.support.progress import waiting_for
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.raw_file import GROUND_TRUTH, SUFFIXES, ground_truth_stems, role_of, stem_of

_RECORDING_NOTES = ("job.json", "tally.json")
_CONTENT_FOLDER = "content"


def _json_files(folder: Path, stem_pattern: str = "*") -> list[Path]:
    """Return one file for each stem, since people often unpack a copy beside the .gz."""
    found: dict[Path, Path] = {}
    for suffix in SUFFIXES:
        for path in folder.glob(stem_pattern + suffix):
            if not path.name.startswith("."):
                found.setdefault(path.with_name(stem_of(path)), path)
    truths = set()
    for path in found.values():
        truths |= {
            path.with_name(stem) for stem in ground_truth_stems(path) if stem != stem_of(path)
        }
    return [found[stem] for stem in sorted(found.keys() - truths)]


def _split_files(path: Path, roles: Sequence[str] | None) -> list[Path]:
    """Return the split's file, or in RxR's folder that of each role. By default it is guide."""
    if not path.is_dir():
        if roles and role_of(path) and list(roles) != [role_of(path)]:
            raise OnavError(
                f"{path} holds one role, and the protocol's episodes.roles are "
                f"{' and '.join(roles)}. Name its folder, or change the protocol."
            )
        return [path]
    candidates = [each for each in _json_files(path) if each.name not in _RECORDING_NOTES]
    with_roles = list(filter(role_of, candidates))
    if not with_roles or (len(candidates) == 1 and not roles):
        return [_split_file(path, candidates)]
    files = []
    for role in roles or ["guide"]:
        of_role = [each for each in with_roles if role_of(each) == role]
        if not of_role:
            raise OnavError(
                f"{path} has no SPLIT_{role}.json.gz. Name another file, or set the protocol's "
                "episodes.roles."
            )
        files.append(_split_file(path, of_role))
    return files


def _split_file(folder: Path, candidates: list[Path]) -> Path:
    named_as_folder = [path for path in candidates if stem_of(path) == folder.resolve().name]
    likeliest = named_as_folder or candidates
    if len(likeliest) == 1:
        return likeliest[0]
    if not candidates and command_that_wrote(folder) == "record":
        raise OnavError(f"{folder} is not a finished recording. Run `onav record` again.")
    if candidates:
        names = ", ".join(path.name for path in candidates)
        raise OnavError(f"{folder} holds several episode files ({names}). Name one of them.")
    message = f"{folder} holds no split file (NAME.json.gz)."
    below = sorted({str(path.parent) for path in _json_files(folder, "[!.]*/*")})
    if below:
        message += f" Name one of: {', '.join(below)}."
    raise OnavError(message)


def _has_split_beside(truth: Path) -> bool:
    others = (path for path in _json_files(truth.parent) if path != truth)
    return any(stem_of(truth) in ground_truth_stems(path) for path in others)


def open_files(
    path: Path, places: list[Path], roles: Sequence[str] | None = None
) -> Iterator[EpisodeFile]:
    """Yield each file of a split, and add to `places` where they were looked for."""
    places.append(path)
    if path.is_dir() and path.name == _CONTENT_FOLDER:
        yield from map(EpisodeFile, _json_files(path))
        return
    if path.is_file() and stem_of(path).endswith(GROUND_TRUTH) and _has_split_beside(path):
        raise OnavError(f"{path} holds the actions of a split. Name the split's file beside it.")
    for file in _split_files(path, roles):
        yield from _with_content_files(EpisodeFile(file), places)


def _with_content_files(top: EpisodeFile, places: list[Path]) -> Iterator[EpisodeFile]:
    folder = top.path.parent
    template = (top.content_pattern or "content/{scene}.json.gz").removeprefix("{data_path}/")
    places += [top.path, inside(folder, template, f"{top.path}: content_scenes_path").parent]
    yield top
    stem = template.removesuffix(".gz").removesuffix(".json")
    if stem.count("{scene}") != 1:
        raise OnavError(f"{top.path}: content_scenes_path must hold {{scene}} once.")
    pattern = "*".join(glob.escape(piece) for piece in stem.split("{scene}"))
    for content in _json_files(folder, pattern):
        if content != top.path:
            yield EpisodeFile(content)


def chosen_positions(file: EpisodeFile, choice: EpisodeChoice | None) -> Sequence[int]:
    """Return the positions of the episodes that are in a chosen language, or that state none."""
    if choice is None or not choice.languages:
        return range(len(file))
    languages = {None, *choice.languages}
    return [position for position in range(len(file)) if file.language(position) in languages]


def count_episodes(path: Path, choice: EpisodeChoice | None = None) -> int:
    """Count the chosen episodes of the whole split, of which `path` may be one content file."""
    roles = choice.roles if choice else None
    count = 0
    with waiting_for(f"the episodes of {path} to be counted"):
        if path.is_file() and path.absolute().parent.name == _CONTENT_FOLDER:
            for neighbour in _json_files(path.parent):
                with suppress(OnavError):  # A damaged one does not keep this one from being played.
                    count += len(chosen_positions(EpisodeFile(neighbour), choice))
            return count
        copies = CopyCheck()
        for file in open_files(path, [], roles):
            copies.add(file.path, file.written_hashes())
            count += len(chosen_positions(file, choice))
    return count


class CopyCheck:
    """A check for a file that mostly repeats another, as a backup or a second download does."""

    def __init__(self) -> None:
        self._file_of: dict[int, Path] = {}
        self._sizes: dict[Path, int] = {}

    def add(self, file: Path, episodes: Collection[int]) -> None:
        """Refuse `file` if it is such a copy. `episodes` has a hash of each distinct episode."""
        shared = Counter(self._file_of[each] for each in episodes if each in self._file_of)
        for other, count in shared.items():
            is_most = 2 * count > min(len(episodes), self._sizes[other])
            if is_most and not _are_different_units(file, other):
                raise OnavError(
                    f"{file} and {other} hold the same {count:,} episode(s), which would count "
                    "twice. Move the copy out of the split."
                )
        self._file_of.update(dict.fromkeys(episodes, file))
        self._sizes[file] = len(episodes)


def _are_different_units(first: Path, second: Path) -> bool:
    """A recording cuts one file into numbered ones, so that file's own repeats can span them."""
    numbers = [re.match(r"\d{6}-", path.name) for path in (first, second)]
    return len({number[0] for number in numbers if number}) == 2

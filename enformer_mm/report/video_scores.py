"""The result of `test` on videos, alone or combined with a result on images."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enformer_mm.errors import format_truncated_list
from enformer_mm.files.atomic import write_text
from enformer_mm.files.text import read_json
from enformer_mm.report.display import Block
from enformer_mm.report.page import write_page
from enformer_mm.report.results import Scores, list_protocol_notes, write_scores
from enformer_mm.report.tables import Table, format_interval, format_score, write_csv
from enformer_mm.scoring.operating import LESION_IOU
from enformer_mm.scoring.video import COUNTS, RATIOS, compute_ratios, summarise_video_counts

VIDEO_PAGE_NAME = "videos.html"
_POLYP_COLUMNS = ("id", "first_seen", "seconds_to_detection", "frames", "frames_found", "tracks")


@dataclass(frozen=True)
class ScoredVideo:
    """One video's counts. Journals store it as JSON, under these field names."""

    set_name: str
    name: str
    group: str | None
    counts: dict[str, float]
    polyps: list[list[Any]]
    """Per polyp: its id, first_seen, seconds_to_detection, frames, frames_found and tracks."""
    remark: str = ""
    is_seen: bool = False
    """Whether the model trained or validated on one of its frames. If so, it is not scored."""
    reference: str = ""
    """A digest of the annotated boxes, which `compare` requires two results to share."""


class VideoScores(Scores):
    """The scores of a test on videos. `videos` has one `ScoredVideo` per scored video."""

    def __init__(self, videos: Sequence[ScoredVideo], protocol: Mapping[str, Any]) -> None:
        self.videos = [video for video in videos if not video.is_seen]
        self.sets = {}
        for name in dict.fromkeys(video.set_name for video in self.videos):
            set_videos = [video for video in self.videos if video.set_name == name]
            delays = [
                [delay for _, _, delay, *_ in v.polyps if delay is not None] for v in set_videos
            ]
            self.sets[name] = summarise_video_counts(
                [v.counts for v in set_videos], [v.group for v in set_videos], delays
            )
        self.protocol = {
            "task": "video",
            **protocol,
            "box_iou": LESION_IOU,
            "videos_left_out": [video.name for video in videos if video.is_seen],
        }

    def get_blocks(self) -> list[Block]:
        """Return a table per set, followed by the notes."""
        return [*map(self._build_table, self.sets), *self.list_notes(), *self._describe_output()]

    def list_notes(self) -> list[str]:
        """Return a list of messages: per-video remarks, excluded videos and protocol notes."""
        notes = [f"{video.name}: {video.remark}." for video in self.videos if video.remark]
        if excluded := self.protocol["videos_left_out"]:
            notes.append(
                f"Left out {format_truncated_list(excluded, 20)}: the model trained or validated "
                f"on frames of {'it' if len(excluded) == 1 else 'these videos'}."
            )
        return notes + list_protocol_notes(self.protocol)

    def save_results(self, directory: Path, page_name: str = "report.html") -> None:
        """Write scores.json, per_video.csv, per_polyp.csv and `page_name` to `directory`."""
        write_scores(directory, self.sets, self.protocol)
        video_rows = [
            [
                v.set_name,
                v.name,
                *map(compute_ratios(v.counts).get, RATIOS),
                *map(v.counts.get, COUNTS),
            ]
            for v in self.videos
        ]
        polyp_rows = [[v.set_name, v.name, *polyp] for v in self.videos for polyp in v.polyps]
        write_csv(
            directory / "per_video.csv",
            ["set", "video", *RATIOS, *COUNTS, "group", "reference"],
            ([*row, v.group, v.reference] for row, v in zip(video_rows, self.videos, strict=True)),
        )
        write_csv(directory / "per_polyp.csv", ["set", "video", *_POLYP_COLUMNS], polyp_rows)
        write_page(
            directory,
            "video_scores.html",
            page_name,
            protocol=self.protocol,
            sets=self.sets,
            keys=list(RATIOS),
            notes=self.list_notes(),
            videos=[(video, compute_ratios(video.counts)) for video in self.videos],
            polyps=sorted(polyp_rows, key=lambda row: row[-2] / row[-3]),
        )

    def _build_table(self, name: str) -> Table:
        """Build the table of scores and confidence intervals for the test set `name`."""
        summary = self.sets[name]
        rows = [
            [key, format_score(summary[key]), format_interval(interval)]
            for key, interval in summary["intervals"].items()
        ]
        title = ", ".join(
            f"{round(summary[key], 2):g} {key.removesuffix('s') if summary[key] == 1 else key}"
            for key in ("videos", "minutes", "polyps")
        )
        return Table(["score", "value", "95% CI"], rows, title=f"{name}: {title}")


class MixedScores(Scores):
    """The scores of a test on images, combined with those of the videos in `--negatives`."""

    def __init__(self, images: Scores, videos: VideoScores) -> None:
        self.images, self.videos = images, videos
        self.sets = images.sets | videos.sets
        self.protocol = images.protocol
        self.protocol["videos"] = {"page": VIDEO_PAGE_NAME}

    def get_blocks(self) -> list[Block]:
        """Return the image result's blocks, followed by the video result's."""
        return [*self.images.get_blocks(), *self.videos.get_blocks(), *self._describe_output()]

    def save_results(self, directory: Path) -> None:
        """Write the image and video results to `directory`, merged into one scores.json."""
        self.videos.save_results(directory, VIDEO_PAGE_NAME)
        self.images.save_results(directory)
        contents = read_json(directory / "scores.json")
        contents["sets"] |= self.videos.sets
        contents["protocol"]["videos"] = self.videos.protocol
        write_text(directory / "scores.json", json.dumps(contents, indent=1))

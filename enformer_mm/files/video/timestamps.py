"""Conversion of a recorder's timestamps to frame numbers and playback times."""

from collections import deque

from enformer_mm.files.video.sources import DamagedSpan

_MAX_START_OFFSET_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 10.0
_DECODER_DELAY = 32
"""The maximum number of frames that a decoder outputs between a packet and that packet's frame."""


class FrameClock:
    """A clock that assigns frame numbers and times in seconds from 0, and detects dropped frames.

    Many recorders use a variable frame rate, so a timestamp gap counts as dropped frames only if
    the decoder reported an error in that interval or returned no frames for its packets.

    Args:
        frame_interval: The declared interval between consecutive frames, in seconds.
        start: The declared timestamp of the first frame in seconds, or None if unknown.
        allows_discontinuities: Whether the container format permits timestamp discontinuities, as
            in concatenated recordings.
    """

    def __init__(
        self, frame_interval: float, start: float | None, *, allows_discontinuities: bool
    ) -> None:
        self.frame_interval, self.allows_discontinuities = frame_interval, allows_discontinuities
        self.damage: list[DamagedSpan] = []
        self._origin = start
        self._number, self._seconds = -1, -frame_interval
        self._packet_timestamps: deque[float] = deque(maxlen=1024)
        self._frames_since_error = _DECODER_DELAY
        self._pending_error_seconds: float | None = None
        """The time of an error that no gap between frames has accounted for yet."""

    @property
    def has_recent_error(self) -> bool:
        """Whether an error or a skip occurred within the last `_DECODER_DELAY` frames."""
        return self._frames_since_error < _DECODER_DELAY

    def record_packet(self, timestamp: float) -> None:
        """Record that a packet with `timestamp` was sent to the decoder."""
        self._packet_timestamps.append(timestamp)

    def record_skip(self) -> None:
        """Record that the demuxer skipped bytes, which may have been padding or frames."""
        self._frames_since_error = 0

    def record_error(self) -> None:
        """Record that a packet could not be read or decoded, or that an error was concealed."""
        self._frames_since_error = 0
        if self._pending_error_seconds is None:
            self._pending_error_seconds = self._seconds + self.frame_interval

    def assign_timestamp(
        self, timestamp: float | None, next_timestamp: float | None
    ) -> tuple[int, float]:
        """Return the frame number and playback time in seconds of the frame at `timestamp`."""
        expected_seconds = self._seconds + self.frame_interval
        seconds = (
            expected_seconds
            if timestamp is None
            else self._compute_playback_time(timestamp, next_timestamp)
        )
        missing_count = round((seconds - expected_seconds) / self.frame_interval)
        if missing_count > 0 and (
            self.has_recent_error or self._count_undecoded_packets(seconds) > 1
        ):
            self._record_damage(DamagedSpan(expected_seconds, seconds))
            self._number += missing_count
        elif self._pending_error_seconds is not None and not self.has_recent_error:
            self._record_damage(
                DamagedSpan(self._pending_error_seconds, self._pending_error_seconds)
            )
        self._frames_since_error += 1
        self._number, self._seconds = self._number + 1, seconds
        return self._number, seconds

    def finish_stream(self, missing_seconds: float) -> None:
        """Append trailing damage to `damage`. `missing_seconds` is the truncated duration."""
        end = self._seconds + self.frame_interval
        if (
            self._pending_error_seconds is not None
            and self._packet_timestamps
            and self._origin is not None
        ):
            undecoded_count = round(
                (max(self._packet_timestamps) - self._origin - self._seconds) / self.frame_interval
            )
            if 0 < undecoded_count < _DECODER_DELAY:
                missing_seconds += self.frame_interval * undecoded_count
        if missing_seconds:
            self._record_damage(DamagedSpan(end, end + missing_seconds))
        elif self._pending_error_seconds is not None:
            self._record_damage(
                DamagedSpan(self._pending_error_seconds, self._pending_error_seconds)
            )

    def _compute_playback_time(self, timestamp: float, next_timestamp: float | None) -> float:
        """Return the playback time of `timestamp`, corrected for outliers and clock resets."""
        if self._origin is None or (
            self._number < 0 and self._is_valid_start_offset(timestamp - self._origin)
        ):
            self._origin = timestamp - (self._seconds + self.frame_interval)
        seconds, expected_seconds = timestamp - self._origin, self._seconds + self.frame_interval
        lookahead = timestamp if next_timestamp is None else next_timestamp
        is_forward = seconds > self._seconds
        if is_forward and self._seconds < lookahead - self._origin < seconds:
            return (self._seconds + lookahead - self._origin) / 2  # One outlier.
        if is_forward and not (
            self.allows_discontinuities and seconds > expected_seconds + _MAX_PAUSE_SECONDS
        ):
            return seconds
        if not is_forward and lookahead - self._origin > self._seconds:
            return min(
                expected_seconds, (self._seconds + lookahead - self._origin) / 2
            )  # Outlier or duplicate.
        self._origin = timestamp - expected_seconds  # The recorder's clock was reset.
        return expected_seconds

    def _is_valid_start_offset(self, seconds: float) -> bool:
        """Return whether a start offset of `seconds` is within tolerance, with no dropped frames.

        A recording that starts between key frames begins with undecodable frames.
        """
        return seconds < 0 or (
            seconds < _MAX_START_OFFSET_SECONDS and self._pending_error_seconds is None
        )

    def _count_undecoded_packets(self, seconds: float) -> int:
        """Count the packets between the last frame and `seconds` that yielded no frame.

        A single undecoded packet may be the second field of an interlaced frame.
        """
        origin, margin = self._origin or 0.0, self.frame_interval / 4
        return sum(
            self._seconds + margin < timestamp - origin < seconds - margin
            for timestamp in self._packet_timestamps
        )

    def _record_damage(self, damage: DamagedSpan) -> None:
        self.damage.append(DamagedSpan(*(round(seconds, 6) for seconds in damage)))
        self._pending_error_seconds = None

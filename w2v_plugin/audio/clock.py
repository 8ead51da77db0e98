"""Where a player falls silent, from a container's timestamps. All times are in seconds."""

from __future__ import annotations

# Live recordings stamp their packets unevenly. FFmpeg's `aresample=async=1` allows as much.
_JITTER = 0.1
# Stamps that fall further behind the sound than this have started again, as after a join.
_RESTART = 0.5
# A broadcast's clock may jump. As in FFmpeg, a step over this is such a jump and not a pause.
_JUMP = 10.0


class Clock:
    def __init__(self, origin: float, starts_late: bool, may_jump: bool) -> None:
        """`origin` is the stamp at which the first of the file's streams starts."""
        self.played = 0.0
        self._origin, self._may_jump = origin, may_jump
        self._tolerance = 0.0 if starts_late else _JITTER
        self._picture: float | None = None
        self._shown = 0.0  # of the picture so far
        self._step = 0.0  # from one picture to the next
        self._picture_origin = origin

    def show(self, stamp: float) -> None:
        """A picture that runs on proves that a long step in the sound's stamps is a pause."""
        step = 0.0 if self._picture is None else stamp - self._picture
        if not -_RESTART <= step <= _JUMP:
            self._picture_origin += step - self._step
            self._shown += self._step
        elif step > 0:
            self._shown, self._step = self._shown + step, step
        self._picture = stamp

    def play(self, stamp: float | None, duration: float) -> float:
        """Takes the next sound, and returns the silence before it. No sound is ever dropped."""
        silence = 0.0 if stamp is None else stamp - self._origin - self.played
        # If the picture's clock broke first, it tells how long the sound pauses at a join.
        by_picture = silence + self._origin - self._picture_origin
        if self._picture is not None and abs(silence) > _JITTER and by_picture >= -_RESTART:
            self._origin, silence = self._picture_origin, by_picture
        unseen = silence - max(0.0, self._shown - self.played)
        if silence < -_RESTART or (self._may_jump and unseen > _JUMP):
            self._origin += silence
            silence = 0.0
        elif silence <= self._tolerance:
            silence = 0.0
        self.played += silence + duration
        self._tolerance = _JITTER
        return silence

"""Decodes with PyAV, which brings FFmpeg's libraries: m4a, video, and files that are irregular.

The samples are what a player would play: silence where the time stamps pause, and nothing for a
packet that cannot be decoded. FFmpeg rarely reports a short or joined file, so the time and the
bytes that it consumed are compared with the file's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from w2v_plugin.audio.files import NO_SAMPLES, AudioError, Source
from w2v_plugin.audio.headers import TAG_STARTS, container_size, id3_size
from w2v_plugin.audio.joins import find_starts
from w2v_plugin.audio.samples import BLOCK_VALUES, Piece, Recording, check_rate, conform

# FFmpeg's names of formats. These have timestamps of their own; it makes up those of the others.
_TIMED = ("mov", "matroska", "ogg", "mpegts", "mpeg", "flv", "asf", "avi", "mxf", "rm")
# These may be cut anywhere, as a recorded broadcast is.
_ENDLESS = ("mpegts", "mpeg", "mp3", "aac", "loas", "ac3", "eac3", "dts", "amr")
# These state the sound's exact duration.
_MEASURED = ("mov", "wv", "ape", "tta")
# These may not tell where they end, and may hold the frames of MP3, AAC or AC-3 themselves.
_UNSIZED = ("matroska", "mpegts", "mpeg", "flv", "asf", "avi", "mxf", "rm")
_OTHERS = ("wav", "w64", "aiff", "caf", "au", "flac", "nistsphere")
_OPTIONS = {
    # Playlists and scripts would make FFmpeg open further files or addresses.
    "format_whitelist": ",".join(dict.fromkeys(_TIMED + _ENDLESS + _MEASURED + _OTHERS)),
    "protocol_whitelist": "none",
}
# Follows a broadcast's sound to a new packet id. PyAV warns of an option that a format lacks.
_BROADCAST = {"merge_pmt_versions": "1"}
# Some formats show a stream only at its first packet, and FFmpeg looks at their first seconds.
_LOOK_FURTHER = {"analyzeduration": str(600 * 10**6), "probesize": str(200 * 10**6)}
_LONGEST_PAUSE = 12 * 3600
_MISSING_SECONDS = 0.25  # more than an encoder's delay
_DAMAGED_SHARE = 0.1
# In seconds. Live recordings stamp their packets unevenly; FFmpeg's `aresample` allows as much.
_JITTER = 0.1
# Stamps that fall further behind the sound than this have started again, as after a join.
_RESTART = 0.5
# A broadcast's clock may jump. As in FFmpeg, a step over this is such a jump and not a pause.
_JUMP = 10.0


def open_container(
    source: Source, stack: ExitStack, format: str | None = None, **options: str
) -> Recording:
    """Opens the default sound track. `format` and `options` are those of FFmpeg's demuxers."""
    container = _open(source, stack, format, options)
    if container.format.name == "mpegts":
        container = _open(source, stack, format, options := options | _BROADCAST)
    if not container.streams.audio:
        container = _open(source, stack, format, options | _LOOK_FURTHER)
    if not container.streams.audio:
        raise AudioError(source.location, "has no sound track. Export it again with its sound.")
    if (stated := container_size(source.head)) > source.size:
        raise source.truncated(f"{source.size:,} of {stated:,} bytes are there")
    track = _Track(container, source)
    pieces = _gathered(track.pieces())
    # A container's header can be wrong about both, as it is for HE-AAC.
    if (first := next(pieces, None)) is None:
        raise AudioError(source.location, NO_SAMPLES)
    rate, channels = first[0], first[1].shape[1]
    blocks = conform(itertools.chain([first], pieces), rate, channels)
    return Recording(rate, channels, None, blocks, track.warnings)


def _open(source: Source, stack: ExitStack, format: str | None, options: dict[str, str]) -> Any:
    try:
        import av
    except ImportError as error:
        raise AudioError(
            source.location,
            "is not audio, or is damaged, or is in a form such as m4a, video or joined MP3 that "
            f"needs PyAV ({error}). Install the package `av`, or convert the file to WAV or FLAC.",
        ) from None
    # Before PyAV 19, a tag that is not UTF-8 is an error unless this says otherwise.
    is_old = int(av.__version__.partition(".")[0]) < 19
    tags: dict[str, Any] = {"metadata_errors": "ignore"} if is_old else {}
    options = _OPTIONS | options
    try:
        container = av.open(source.open(), "r", format, container_options=options, **tags)
    except av.FFmpegError as error:
        raise AudioError(
            source.location, f"is not audio, or is damaged ({error.strerror}). Export it again."
        ) from None
    return stack.enter_context(container)


class _Track:
    """A container's sound, from packets to frames to pieces of samples."""

    def __init__(self, container: Any, source: Source) -> None:
        self.warnings: list[str] = []
        self._container, self._source, self._location = container, source, source.location
        self._consumed = 0  # the offset after the last packet of sound
        self._format = container.format.name.partition(",")[0]
        self._stream = stream = max(container.streams.audio, key=_preference)
        if stream.codec_context is None:
            raise AudioError(
                self._location, "has sound in an unknown codec. Convert it to WAV or FLAC."
            )
        origin = (container.start_time or 0) / 1e6
        self._start = float((stream.start_time or 0) * stream.time_base)
        self._clock = _PlaybackClock(origin, self._start, may_jump=self._format in _ENDLESS)

    def pieces(self) -> Iterator[Piece]:
        """Yields the samples, with silence where the sound starts late or pauses."""
        import av

        timed = self._format in _TIMED
        try:
            for stamp, (rate, block) in _interleaved(self._frames()):
                check_rate(self._location, rate)
                silence = self._clock.play(stamp if timed else None, len(block) / rate)
                if silence > _LONGEST_PAUSE:
                    raise self._damaged(f"its clock jumps by {silence / 3600:,.0f} hours")
                for left in range(round(silence * rate), 0, -rate):
                    yield rate, np.zeros((min(left, rate), block.shape[1]), np.float32)
                yield rate, block
        except av.FFmpegError as error:
            self._check_rest()
            raise self._damaged(error.strerror) from None

    def _frames(self) -> Iterator[Any]:
        """Decodes the packets. A few failures give a warning, and many an error."""
        import av

        packets, end, failures, failure, first = 0, self._start, 0, None, 0.0
        is_vorbis = (self._format, self._stream.codec_context.name) == ("ogg", "vorbis")
        for packet in self._restamped(self._packets()) if is_vorbis else self._packets():
            if packet.size:  # the last one is empty, and flushes the decoder
                packets, failure = packets + 1, None
                if self._format in _MEASURED and packet.pts is not None:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                first = first if failures else self._clock.played
                failures, failure = failures + 1, error.strerror
            else:
                yield from (frame for frame in frames if frame.samples)
        self._check_rest()
        self._check_duration(packets, end - self._start)
        if failure and self._format not in _ENDLESS:
            raise self._damaged(failure)
        if failures > max(2, _DAMAGED_SHARE * packets) or failures == packets > 0:
            raise self._damaged(f"{failures:,} of {packets:,} packets cannot be decoded")
        if failures:
            self.warnings.append(
                f"has damage at {first:.2f} s: {failures:,} of {packets:,} packets were skipped. "
                "Listen to it there."
            )

    def _packets(self) -> Iterator[Any]:
        """Yields the track's packets, and shows a broadcast's pictures to the clock."""
        pictures = self._container.streams.video[:1] if self._format in _ENDLESS else ()
        sounds, tag_left = {stream.index: stream for stream in self._container.streams.audio}, 0
        for packet in self._container.demux(*sounds.values(), *pictures):
            is_sound = packet.stream.index in sounds
            if is_sound:  # the frames that share a packet of the file have its position, or none
                self._consumed = max(self._consumed, packet.pos or 0) + packet.size
            if packet.stream.index != self._stream.index:
                if not is_sound and packet.dts is not None:
                    self._clock.show(float(packet.dts * packet.time_base))
                continue
            if self._format == "mp3" and packet.size:
                # FFmpeg hands on the tags between joined files as packets, cover and all.
                if tag_left <= 0 and (content := bytes(packet)).startswith(TAG_STARTS):
                    start = max(0, content.find(b"ID3"))
                    tag_left = start + max(1, id3_size(content[start:]))
                if tag_left > 0:
                    tag_left -= packet.size
                    continue
            yield packet

    def _restamped(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Moves Vorbis's first Ogg page up to its second. PyAV 19 puts it at 0 wherever it is."""
        page: list[Any] = []
        for packet in packets:
            page.append(packet)
            if packet.pos != page[0].pos:
                break
        is_stamped = len(page) > 1 and all(packet.pts is not None for packet in page)
        if is_stamped and (shift := page[-1].pts - page[-2].pts - page[-2].duration) > 0:
            for packet in page[:-1]:
                packet.pts, packet.dts = packet.pts + shift, packet.pts + shift
            self._start += float(shift * self._stream.time_base)
            pictures = (x for x in self._container.streams.video if x.start_time is not None)
            starts = [float(x.start_time * x.time_base) for x in pictures]
            self._clock = _PlaybackClock(min([self._start, *starts]), self._start, may_jump=False)
        yield from page
        yield from packets

    def _check_rest(self) -> None:
        """Refuses bare frames after a container that states no size, as FFmpeg passes over them."""
        if self._format not in _UNSIZED:
            return
        for offset, format in find_starts(self._source, self._consumed):
            if format not in ("id3", self._format):
                raise AudioError(
                    self._location,
                    f"is two files joined: {format.upper()} follows {offset:,} bytes of "
                    f"{self._format.upper()}. Convert them to one format, and then join them.",
                )

    def _check_duration(self, packets: int, seconds: float) -> None:
        stream = self._stream
        if self._format in _MEASURED and stream.duration and not 0 < stream.frames <= packets:
            stated = float(stream.duration * stream.time_base)
            if stated - seconds > _MISSING_SECONDS:
                raise self._source.truncated(f"{seconds:.2f} of {stated:.2f} s are there")

    def _damaged(self, evidence: str | None) -> AudioError:
        return AudioError(self._location, f"is truncated or damaged ({evidence}). Export it again.")


class _PlaybackClock:
    """Finds from a container's time stamps, in seconds, where a player falls silent."""

    def __init__(self, origin: float, start: float, may_jump: bool) -> None:
        """`origin` is the stamp at which the file's first stream starts, and `start` the sound."""
        self.played = 0.0
        self._origin, self._may_jump = origin, may_jump
        self._tolerance = 0.0 if start > origin + 1e-3 else _JITTER
        self._picture: float | None = None
        self._shown = 0.0  # of the picture so far
        self._step = 0.0  # from one picture to the next
        self._picture_origin = origin

    def show(self, stamp: float) -> None:
        """Takes the next picture. One that runs on proves that a long step in sound is a pause."""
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


def _preference(stream: Any) -> tuple[bool, bool]:
    """Ranks a track by whether it can be decoded, and then whether a player starts with it."""
    import av

    is_default = bool(stream.disposition & av.stream.Disposition.default)
    return stream.codec_context is not None, is_default


def _interleaved(frames: Iterable[Any]) -> Iterator[tuple[float | None, Piece]]:
    """Yields stamps and samples. Before PyAV 18, `to_ndarray` crashes on 8 planar channels."""
    import av

    for (_, _, rate), run in itertools.groupby(
        frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)
    ):
        converter = av.AudioResampler("flt")  # keeps the rate, and so holds nothing back
        for frame in run:
            for packed in converter.resample(frame):
                yield frame.time, (rate, packed.to_ndarray().reshape(packed.samples, -1))


def _gathered(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Joins a codec's frames into blocks, as they are too short to be worth a call each."""
    for (rate, _), run in itertools.groupby(pieces, lambda piece: (piece[0], piece[1].shape[1])):
        blocks, values = [], 0
        for _, block in run:
            blocks.append(block)
            values += block.size
            if values >= BLOCK_VALUES:
                yield rate, np.concatenate(blocks)
                blocks, values = [], 0
        if blocks:
            yield rate, np.concatenate(blocks)

"""Checks a file's header against its bytes, from a few small reads and without decoding.

libsndfile believes a header, and gives no sign of the audio past its count. FFmpeg finds a file's
end only by reading all its packets, which takes 10 times as long for MP3, 20 for FLAC and 200 for
WAV. So the fields that state a length are read here, and one that is too low is mended in the bytes
that libsndfile gets.
"""

from __future__ import annotations

import itertools
import re
import struct
from typing import NamedTuple

from w2v_plugin.audio.files import CHUNK_BYTES, Source

WAV, FLAC, OGG = (b"RIFF", b"RF64"), b"fLaC", b"OggS"
ID3V1_BYTES = 128
TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 576, 640)

_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_STRAY_BYTES = 64  # some writers leave a few after a WAV's samples
_LONGEST_PADDING, _LONGEST_TRAILER = 1 << 16, 1 << 20
_FLAC_SYNC = b"\xff\xf8"  # starts a frame, whose number follows after two more bytes
_FLAC_COUNT = (1 << 36) - 1
_MPEG_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_CRC16 = [byte << 6 ^ byte << 7 ^ 0xC001 * (byte.bit_count() & 1) for byte in range(256)]
_OPUS_FRAMES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4


class Header(NamedTuple):
    samples: int  # of one channel, at `rate`
    rate: int
    channels: int


def id3_size(head: bytes) -> int:
    """Returns the size of the ID3v2 tag that starts these bytes, or 0."""
    if len(head) < 10 or not head.startswith(b"ID3"):
        return 0
    footer = 10 if head[5] & 0x10 else 0
    return 10 + (head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9]) + footer


def after_tags(source: Source, offset: int = 0) -> int:
    """Returns the offset after any ID3v2 tags, which taggers put before files of every format."""
    while size := id3_size(source.read(offset, 10)):
        offset += size
    return offset


def container_size(head: bytes) -> int:
    """Returns the size that Matroska or AVI states, or 0. FFmpeg does not notice a shorter file."""
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else size
    before, segment, rest = head[:256].partition(b"\x18\x53\x80\x67")
    if not (head.startswith(b"\x1a\x45\xdf\xa3") and rest):
        return 0
    # The leading zeros give the number's width. All ones mean that the size is not known.
    width = 9 - rest[0].bit_length()
    ones = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width], "big") & ones
    return 0 if size == ones else len(before + segment) + width + size


def sphere_field(source: Source, name: bytes) -> int:
    """Returns a number from a SPHERE header, or 0."""
    field = re.search(rb"\n%b -\w+ (\d{1,18})\s" % name, source.head[:1024])
    return int(field[1]) if field else 0


# WAV


def plain_wav_header(source: Source) -> Header | None:
    """Returns the header of a file of 16-bit samples that end with it, as most of a corpus's do."""
    data = wav_data(source)
    if not data or data[1] != source.size or source.head[12:22] != b"fmt \x10\0\0\0\1\0":
        return None
    channels, rate, frame_bytes, bits = struct.unpack_from("<Hi4xHH", source.head, 22)
    if not (channels in (1, 2) and rate > 0 and (frame_bytes, bits) == (2 * channels, 16)):
        return None
    return Header((data[1] - data[0]) // frame_bytes, rate, channels)


def wav_data(source: Source) -> tuple[int, int] | None:
    """Returns where the samples begin, and where the header says that they end."""
    if not (source.head.startswith(WAV) and source.head[8:12] == b"WAVE"):
        return None
    offset, long_size = 12, None
    while len(header := source.read(offset, 8)) == 8 and _CHUNK_NAME.match(header):
        name, size = struct.unpack("<4sI", header)
        offset += 8
        if name == b"ds64":
            long_size = int.from_bytes(source.read(offset + 8, 8), "little")
        elif name == b"data":
            return offset, offset + (size if long_size is None else long_size)
        offset += size + size % 2
    return None


def wav_chunk_size(source: Source, offset: int) -> int | None:
    """Returns the size of the chunk that starts here and fits in the file, if there is one."""
    header = source.read(offset, 8)
    if len(header) < 8 or not _CHUNK_NAME.match(header) or header.startswith(WAV):
        return None
    size = int.from_bytes(header[4:], "little")
    return size if offset + 8 + size <= source.size else None


def overrunning_wav_samples(source: Source) -> Source | None:
    """Returns the bare samples of a WAV with more than it states: never closed, or over 4 GiB.

    Chunks, tags and padding after the stated end are not samples.
    """
    start, end = wav_data(source) or (0, source.size)
    if (rest := source.size - end) <= _STRAY_BYTES:
        return None
    for place in (end, end + 1):
        is_named = source.read(place, 16).startswith((*TAG_STARTS, b"LIST", b"id3 "))
        if is_named or wav_chunk_size(source, place) is not None:
            return None
    is_padding = rest <= _LONGEST_PADDING and not any(source.read(end, rest))
    return None if is_padding else source.part(start, source.size)


# FLAC, as in RFC 9639


def flac_header(source: Source) -> Header:
    """Returns what STREAMINFO states: a rate of 20 bits, channels of 3 and a count of 36."""
    bits = int.from_bytes(source.read(18, 8), "big")
    return Header(bits & _FLAC_COUNT, bits >> 44, (bits >> 41 & 7) + 1)


def flac_body(source: Source) -> int:
    """Returns the offset after the last block of metadata."""
    offset, last = 4, False
    while not last and len(header := source.read(offset, 4)) == 4:
        offset, last = offset + 4 + int.from_bytes(header[1:], "big"), header[0] >= 0x80
    return offset


def last_flac_frame(source: Source) -> int | None:
    """Returns the offset of the frame that the header counts last, if the file ends with it."""
    frames, largest = _flac_frames(source), int.from_bytes(source.read(15, 3), "big")
    first = source.read(body := flac_body(source), 4)
    if not (frames and largest and len(first) == 4 and first.startswith(_FLAC_SYNC)):
        return None
    if source.size - body > frames * largest + ID3V1_BYTES:
        return None
    start = max(0, source.size - largest - ID3V1_BYTES)
    tail = source.read(start, source.size - start)
    # The sync code occurs by chance too, so the search goes on past numbers that are far off.
    last, beyond, place = _frame_number(frames - 1), _frame_number(frames), len(tail)
    while (place := tail.rfind(_FLAC_SYNC, 0, place)) >= 0:
        if tail.startswith(beyond, place + 4):
            break
        # All frames have the same codes for the rate and the depth.
        if tail.startswith(last, place + 4) and not (
            (tail[place + 2] ^ first[2] | tail[place + 3] ^ first[3]) & 0x0F
        ):
            return start + place
    return None


def mended_flac(source: Source) -> Source:
    """Returns the file, with its count marked as unknown if it has a frame beyond that count."""
    frames = _flac_frames(source)
    if not frames or last_flac_frame(source):
        return source
    if not any(source.find(_FLAC_SYNC + b".." + re.escape(_frame_number(frames)))):
        return source
    head = int.from_bytes(source.read(0, 26), "big") & ~_FLAC_COUNT
    return source.part(26, source.size, head.to_bytes(26, "big"))


def _flac_frames(source: Source) -> int:
    """Returns the number of frames that the header implies, or 0 if their length varies."""
    shortest, longest = source.head[8:10], source.head[10:12]
    block = int.from_bytes(shortest, "big")
    frames = -(-flac_header(source).samples // block) if block and shortest == longest else 0
    return frames if frames < 0x110000 else 0


def _frame_number(number: int) -> bytes:
    """Codes a frame's number, which FLAC does as UTF-8 codes a character."""
    return chr(number).encode("utf-8", "surrogatepass")


# MP3


def _mpeg_frame_sizes(layer: int) -> dict[bytes, int]:
    """Maps the first three bytes of each valid header of Layer II or III to its frame's size."""
    sizes, mpeg1 = {}, KILOBITS if layer == 3 else (32, *KILOBITS[2:])
    for version, rate, bits, crc, low in itertools.product(
        _MPEG_RATES, range(3), range(14), range(2), range(4)
    ):
        second = 0xE0 | version << 3 | (4 - layer) << 1 | crc
        header = bytes([0xFF, second, (bits + 1) << 4 | rate << 2 | low])
        kilobits = (mpeg1 if version == 3 else _MPEG2_KILOBITS)[bits]
        size = (72_000 if layer == 3 and version != 3 else 144_000) * kilobits
        sizes[header] = size // _MPEG_RATES[version][rate] + (low >> 1)  # and the padding byte
    return sizes


MP3_SIZES, MP2_SIZES = _mpeg_frame_sizes(3), _mpeg_frame_sizes(2)


class XingTable(NamedTuple):
    """The first frame of an MP3, which may hold a table that states the file's length."""

    frame: bytes  # its first bytes
    place: int  # where in them a table belongs
    frames: int  # after this one; 0 if not stated
    size: int  # of the file without its tags; 0 if not stated


def xing_table(source: Source, start: int) -> XingTable:
    frame = source.read(start, 192)
    frame = frame[: MP3_SIZES[frame[:3]]].ljust(192, b"\0")
    mono = frame[3] >> 6 == 3
    place = 4 + ((17 if mono else 32) if frame[1] & 0x08 else (9 if mono else 17))
    name, flags, frames, size = struct.unpack_from(">4s3I", frame, place)
    flags = flags if name in (b"Xing", b"Info") else 0
    return XingTable(frame, place, frames if flags & 1 else 0, size if flags & 3 == 3 else 0)


def mended_mp3(source: Source, start: int) -> Source | None:
    """Returns the file with a table that counts all its frames, or None if they are not one run.

    libsndfile stops at the table's count, at a guess where there is none, and at a change of rate.
    FFmpeg reads on, but gives a file without a table another length, which `hash_excerpt` hashes.
    """
    frame, place, stated, size = xing_table(source, start)
    if stated and size:
        if source.size < 0.99 * size:  # taggers leave the figure slightly off
            raise source.truncated(f"{source.size:,} of {size:,} bytes are there")
        if _has_true_checksum(frame, place + 154) and not _holds_mp3(source, start + size):
            return source
    found, end = _count_mp3_frames(source, start)
    if not found or _holds_mp3(source, end):
        return None
    if not stated:
        header = bytes([0xFF, frame[1] | 0x01, 0x90 | frame[2] & 0x0C, frame[3]])
        table = header.ljust(place, b"\0") + struct.pack(">4s2I", b"Xing", 1, found)
        return source.part(start, end, table.ljust(MP3_SIZES[header[:3]], b"\0"))
    if stated == found - 1:
        return source
    if size != end - start:  # a second file, whose padding the first one's table does not tell
        return None
    table = frame[: place + 8] + struct.pack(">I", found - 1)
    return source.part(start + len(table), end, table)


def _has_true_checksum(frame: bytes, place: int) -> bool:
    """Whether the encoder's CRC-16 vouches for the table, which saves reading the whole file.

    LAME sums the bytes before the checksum. FFmpeg always sums 190, with the checksum as zeros.
    """
    stated, crc = int.from_bytes(frame[place : place + 2], "big"), 0
    for content in (frame[:place], (b"\0\0" + frame[place + 2 :])[: 190 - place]):
        for byte in content:
            crc = crc >> 8 ^ _CRC16[crc & 0xFF ^ byte]
        if crc == stated:
            return True
    return False


def _count_mp3_frames(source: Source, start: int) -> tuple[int, int]:
    """Returns how many whole frames have the first one's rate and channels, and where they end."""
    first, count = source.read(start, 4), 0
    layout = first[1] & 0xFE, first[2] & 0x0C, first[3] >= 0xC0
    while True:
        chunk, at = source.read(start, CHUNK_BYTES), 0
        while (size := MP3_SIZES.get(chunk[at : at + 3])) and at + size <= len(chunk):
            if (chunk[at + 1] & 0xFE, chunk[at + 2] & 0x0C, chunk[at + 3] >= 0xC0) != layout:
                break
            count, at = count + 1, at + size
        if not at:
            return count, start
        start += at


def _holds_mp3(source: Source, offset: int) -> bool:
    """Whether there may be audio from here on, and not only tags or a part of a frame."""
    if not 0 < source.size - offset <= _LONGEST_TRAILER:
        return offset < source.size
    rest = source.read(offset, _LONGEST_TRAILER)
    for match in re.finditer(rb"(?s)\xff(?=(..))", rest):
        size = MP3_SIZES.get(b"\xff" + match[1])
        if size and rest.startswith(b"\xff" + match[1][:1], match.start() + size):
            return True
    return False


# Ogg, as in RFC 3533


class OggLink(NamedTuple):
    """Streams that play together. libsndfile reads only a file's first link, and closes gaps."""

    body: int  # where the streams' first pages end
    end: int
    is_plain: bool  # one stream, whose clock never runs further than its packets could


def first_ogg_link(source: Source) -> OggLink:
    """Walks the pages. A recorded live stream has no closing page, but ends with a whole one."""
    body = end = played = 0
    is_plain, codec = True, b""
    while (head := source.read(end, 27 + 255 + 30)).startswith(OGG):
        flags, granule, segments = struct.unpack_from("<5xBq12xB", head.ljust(27))
        if flags & 2 and end > body:  # a stream's first page, but not among those of the others
            break
        sizes, packet = head[27 : 27 + segments], b"" if flags & 1 else head[27 + segments :]
        codec = codec if end else packet
        end += 27 + segments + sum(sizes)
        if end > source.size:
            raise source.truncated("it ends in the middle of an Ogg page")
        longest, packets = _longest_packet(codec, packet), segments - sizes.count(255)
        has_gap = played and longest and granule - played > (packets + 1) * longest
        if has_gap or head[14:18] != source.head[14:18]:  # the stream's serial number
            is_plain = False
        body, played = end if flags & 2 else body, max(played, granule)
    return OggLink(body, end, is_plain and not head.startswith(OGG))


def _longest_packet(codec: bytes, packet: bytes) -> int | None:
    """Returns the samples of Vorbis's long block, or those of an Opus packet (RFC 6716)."""
    if codec.startswith(b"\x01vorbis") and len(codec) > 28:
        return 1 << (codec[28] >> 4) >> 1
    if codec.startswith(b"OpusHead") and len(packet) > 1:
        return _OPUS_FRAMES[packet[0] >> 3] * (1, 2, 2, packet[1] & 0x3F)[packet[0] & 3]
    return None

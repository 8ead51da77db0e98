// Opens a recording at its own sample rate, as {rate, length, read(start, stop)}. `read` gives one
// Float32Array for each channel.
//
// Plain WAV, MP3 and the AAC in MP4 are read piece by piece. All else is decoded whole. The
// browser's decoder resamples unless it is told the file's rate, and its filter changes the text.
//
// Opus does not give the samples that `w2v` reads. In WebM, Chromium and FFmpeg drop up to 4 ms
// more or less of the encoder's delay, and their two decoders filter low bit rates differently.

const USUAL_RATE = 48000; // of Opus, and high enough for a file whose rate is unknown
const HEAD_BYTES = 1 << 16;
const STRAY_BYTES = 64; // some writers leave a few after a WAV's samples
const CUT_SHORT = new Error("The file is cut short. Copy it again.");

async function openRecording(file) {
  await bytesOf(file, 0, 1).catch(() => {
    throw new Error("This is a folder, or a file that was moved. Choose the files themselves.");
  });
  if (!file.size) throw new Error("The file is empty.");
  // Of a header that makes no sense here, the browser's decoder is the judge.
  const pass = (error) => (error === CUT_SHORT ? Promise.reject(error) : null);
  const recording =
    (await openWav(file)) ?? (await openFrames(file).catch(pass)) ?? (await openWhole(file));
  if (!recording.length) throw new Error("The file has no sound in it.");
  return recording;
}

async function bytesOf(file, start, count) {
  return new DataView(await file.slice(start, start + count).arrayBuffer());
}

/** Returns bytes as a string with a character for each, for patterns to search. */
function asString(view) {
  return Array.from(new Uint8Array(view.buffer), (byte) => String.fromCharCode(byte)).join("");
}

// By WAV's code for the format, and the bytes of a sample.
const WAV_SAMPLES = {
  "1 1": (view, at) => view.getUint8(at) / 128 - 1,
  "1 2": (view, at) => view.getInt16(at, true) / 2 ** 15,
  "1 3": (view, at) => (view.getInt16(at + 1, true) * 256 + view.getUint8(at)) / 2 ** 23,
  "1 4": (view, at) => view.getInt32(at, true) / 2 ** 31,
  "3 4": (view, at) => view.getFloat32(at, true),
  "3 8": (view, at) => view.getFloat64(at, true),
};

/** Returns null for any other file than a WAV of plain samples. */
async function openWav(file) {
  if (!/^(RIFF|RF64)....WAVE/s.test(asString(await bytesOf(file, 0, 12)))) return null;
  let format, start = 12, size, longSize;
  for (; ; start += size + (size % 2)) {
    const chunk = await bytesOf(file, start, 8);
    const name = asString(chunk).slice(0, 4);
    if (chunk.byteLength < 8 || !/^[ -~]+$/.test(name)) return null;
    [start, size] = [start + 8, chunk.getUint32(4, true)];
    if (name === "fmt ") format = await bytesOf(file, start, size);
    if (name === "ds64") longSize = Number((await bytesOf(file, start, 16)).getBigUint64(8, true));
    if (name === "data") break;
  }
  if (!(format?.byteLength >= 16)) return null;
  const isExtended = format.getUint16(0, true) === 0xfffe && format.byteLength >= 26;
  const [channels, rate] = [format.getUint16(2, true), format.getUint32(4, true)];
  const width = Math.ceil(format.getUint16(14, true) / 8), stride = channels * width;
  const sample = WAV_SAMPLES[`${format.getUint16(isExtended ? 24 : 0, true)} ${width}`];
  if (!sample || !channels || rate < SETTINGS.lowestRate) return null;
  return {
    rate,
    length: Math.floor((await wavBytes(file.slice(start), longSize ?? size)) / stride),
    async read(first, stop) {
      const view = await bytesOf(file, start + first * stride, (stop - first) * stride);
      return Array.from({ length: channels }, (_, channel) =>
        new Float32Array(stop - first).map((_, n) => sample(view, n * stride + channel * width)),
      );
    },
  };
}

/**
 * Returns how much of the rest of a WAV file is samples. A program that cannot go back to fill in
 * their size states a huge one, and a recorder that was not closed states too few.
 */
async function wavBytes(rest, stated) {
  if (stated > rest.size + 1 && stated < 0x7e000000) throw CUT_SHORT;
  if (rest.size - stated <= STRAY_BYTES) return Math.min(stated, rest.size);
  const view = await bytesOf(rest, stated, HEAD_BYTES), after = asString(view);
  if (/^.?RIFF....WAVE/s.test(after)) throw new Error("This is two files joined. Add each apart.");
  const isChunk = (at) =>
    /^[\w ]{4}/.test(after.slice(at)) && view.getUint32(at + 4, true) <= rest.size - stated - 8;
  const isPadding = after.length < HEAD_BYTES && !/[^\0]/.test(after);
  const isTag = /^.?(ID3|id3 |TAG|APETAGEX|LIST)/s.test(after);
  return isChunk(0) || isChunk(1) || isPadding || isTag ? stated : rest.size;
}

/** Returns the channels of a whole file at a rate. */
async function decode(file, rate) {
  try {
    const context = new OfflineAudioContext(1, 1, rate);
    const audio = await context.decodeAudioData(await file.arrayBuffer());
    return Array.from({ length: audio.numberOfChannels }, (_, n) => audio.getChannelData(n));
  } catch {
    throw new Error(
      "This browser cannot decode the file. It may be damaged, in a format that the browser " +
        "lacks, or too long for its memory. Save it as WAV or MP3.",
    );
  }
}

async function openWhole(file) {
  const stated = await withoutTags(file).then(statedRate).catch(() => null);
  const rate = stated >= 8000 && stated <= 96000 ? stated : USUAL_RATE; // what all browsers take
  const channels = await decode(file, rate), head = await bytesOf(await withoutTags(file), 0, 26);
  const counted = asString(head).startsWith("fLaC") ? head.getUint32(22) : 0;
  if (rate === stated && channels[0].length < counted) throw CUT_SHORT;
  const read = async (start, stop) => channels.map((channel) => channel.slice(start, stop));
  return { rate, length: channels[0].length, read };
}

/** Returns the sample rate in a file's header, if it has one that is known here. */
async function statedRate(file) {
  const view = await bytesOf(file, 0, HEAD_BYTES), head = asString(view);
  const after = (pattern) => {
    const found = pattern.exec(head);
    return found ? found.index + found[0].length : Infinity; // reading there throws
  };
  if (head.startsWith("RIFF")) return view.getUint32(after(/fmt /) + 8, true);
  if (head.startsWith("fLaC")) return view.getUint32(18) >>> 12;
  if (head.startsWith("OggS")) return view.getUint32(after(/\x01vorbis/) + 5, true);
  if (head.startsWith("\x1aE\xdf\xa3") && !head.includes("A_OPUS")) {
    const at = after(/\xb5[\x84\x88](?=[@-G])/); // Matroska's SamplingFrequency, and its size
    return head[at - 1] === "\x84" ? view.getFloat32(at) : view.getFloat64(at);
  }
  if (head.startsWith("ftyp", 4)) {
    const box = await soundTrack(file);
    return (await box("mdia/minf/stbl/stsd")).getUint16(40);
  }
  const isBareAac = (view.getUint16(0) & 0xfff6) === 0xfff0;
  return isBareAac ? AAC_RATES[(view.getUint8(2) >> 2) & 15] : mp3Frame(view, 0)?.rate;
}

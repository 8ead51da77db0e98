// Reads an MP3, or the AAC sound of an MP4, a few seconds at a time. Decoded whole, an hour of
// stereo takes gigabytes.
//
// Both are rows of frames that a decoder can start anywhere in. An index has their `starts` and
// `sizes` in the file, the `samples` in each, the encoder's padding as `skip` and `trim`, and the
// `header` that a frame needs to stand alone.

const LEAD = 32; // frames that are decoded and dropped, as a frame draws on those before it
const MP3_DELAY = 529; // samples, of any decoder
const AAC_RATES = [
  96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000,
];
const MP3_KILOBITS = {
  1152: [NaN, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
  576: [NaN, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
};

/** Returns null for a file of another kind. */
async function openFrames(file) {
  const isMp4 = asString(await bytesOf(file, 4, 4)) === "ftyp";
  const index = await (isMp4 ? indexMp4 : indexMp3)(file);
  if (!index) return null;
  const { rate, starts, sizes, samples, skip, trim, header } = index;
  const length = starts.length * samples - skip - trim;
  if (length <= 0) return null;

  async function read(start, stop) {
    const first = Math.max(Math.floor((start + skip) / samples) - LEAD, 0);
    const last = Math.ceil((stop + skip) / samples) - 1, base = starts[first];
    const { buffer } = await bytesOf(file, base, starts[last] + sizes[last] - base);
    const frames = sizes.slice(first, last + 1).flatMap((size, n) => [
      header(size),
      new Uint8Array(buffer, starts[first + n] - base, size),
    ]);
    // Decoders differ in what they drop at the start, so samples are counted from the end.
    const [count, spare] = [stop - start, (last + 1) * samples - skip - stop];
    return (await decode(new Blob(frames), rate)).map((channel) => {
      const wanted = channel.subarray(0, channel.length - spare).subarray(-count);
      const filled = new Float32Array(count);
      filled.set(wanted, count - wanted.length);
      return filled;
    });
  }
  await read(0, Math.min(rate, length)); // if the browser cannot, the file is decoded whole
  return { rate, length, read };
}

/** Returns the file without the ID3 tags at its start. */
async function withoutTags(file) {
  const view = await bytesOf(file, 0, 10);
  if (!asString(view).startsWith("ID3")) return file;
  const size = [6, 7, 8, 9].reduce((sum, at) => sum * 128 + view.getUint8(at), 0);
  return withoutTags(file.slice(10 + size));
}

/** Returns the rate, samples and bytes of the MP3 frame at a place, if one starts there. */
function mp3Frame(view, at) {
  const bits = at + 4 <= view.byteLength ? view.getUint32(at) : 0, version = (bits >> 19) & 3;
  if (bits >>> 21 !== 0x7ff || ((bits >> 17) & 3) !== 1) return null;
  const rate = [44100, 48000, 32000][(bits >> 10) & 3] / [4, NaN, 2, 1][version];
  const samples = version === 3 ? 1152 : 576, kilobits = MP3_KILOBITS[samples][(bits >> 12) & 15];
  const size = Math.floor((125 * samples * kilobits) / rate) + ((bits >> 9) & 1);
  return size ? { rate, samples, size } : null;
}

async function indexMp3(file) {
  const untagged = await withoutTags(file), opening = mp3Frame(await bytesOf(untagged, 0, 4), 0);
  if (!opening) return null;
  const { rate, samples } = opening, view = await bytesOf(untagged, 0, untagged.size);
  const header = () => "";
  const index = { rate, samples, starts: [], sizes: [], skip: MP3_DELAY, trim: 0, header };
  // An encoder's first frame has no sound. Its optional fields are followed by the padding.
  const xing = asString(await bytesOf(untagged, 0, 48)).search(/Xing|Info/);
  if (xing >= 0) {
    const flags = view.getUint32(xing + 4);
    if ((flags & 3) === 3 && view.getUint32(xing + 12) > file.size) throw CUT_SHORT; // its bytes
    const tag = [4, 4, 100, 4].reduce((at, size, n) => at + size * ((flags >> n) & 1), xing + 8);
    const padding = view.getUint32(tag + 20);
    index.skip += (padding >> 12) & 0xfff;
    index.trim = Math.max((padding & 0xfff) - MP3_DELAY, 0);
  }
  let at = xing >= 0 ? opening.size : 0;
  for (let frame; (frame = mp3Frame(view, at))?.rate === rate; at += frame.size) {
    if (at + frame.size > untagged.size) return index; // a recorder stopped within this frame
    index.starts.push(file.size - untagged.size + at);
    index.sizes.push(frame.size);
  }
  // Anything but a tag after the frames may be more sound.
  const rest = untagged.slice(at), name = asString(await bytesOf(rest, 0, 8));
  return !rest.size || (rest.size < HEAD_BYTES && /^(TAG|APETAGEX)/.test(name)) ? index : null;
}

/** Returns the contents of all the boxes of an MP4 file that lie at a path of names. */
async function boxesAt(file, name, ...path) {
  const found = [];
  for (let start = 0, size; start + 8 <= file.size; start += Math.max(size, 8)) {
    const view = await bytesOf(file, start, 16), isLarge = view.getUint32(0) === 1;
    size = isLarge ? Number(view.getBigUint64(8)) : view.getUint32(0) || file.size;
    if (!asString(view).startsWith(name, 4)) continue;
    const box = file.slice(start + (isLarge ? 16 : 8), start + size);
    found.push(...(path.length ? await boxesAt(box, ...path) : [box]));
  }
  return found;
}

/** Returns a function that reads a box of an MP4 file's first sound track, by its path. */
async function soundTrack(file) {
  for (const track of await boxesAt(file, "moov", "trak")) {
    const box = async (path) => {
      const [found] = await boxesAt(track, ...path.split("/"));
      return found && bytesOf(found, 0, found.size);
    };
    if (asString(await box("mdia/hdlr")).startsWith("soun", 8)) return box;
  }
}

async function indexMp4(file) {
  const box = await soundTrack(file), table = (name) => box(`mdia/minf/stbl/${name}`);
  // Descriptor 4 names the codec, and descriptor 5 has its settings: plain AAC is of type 2.
  const settings = /esds.*?\x04\x80*.\x40.{12}\x05\x80*.([\x10-\x17])(.)/s;
  const found = settings.exec(asString(await table("stsd")));
  if (!found) return null;
  const bits = found[1].charCodeAt(0) * 256 + found[2].charCodeAt(0);
  const [rateCode, channels] = [(bits >> 7) & 15, (bits >> 3) & 15];
  const header = (size) => Uint8Array.of( // ADTS, whose size counts these 7 bytes
    0xff, 0xf1, 0x40 | (rateCode << 2) | (channels >> 2), (channels << 6) | ((size + 7) >> 11),
    (size + 7) >> 3, ((size + 7) << 5) | 0x1f, 0xfc,
  );
  // Frames lie end to end in chunks, and runs of chunks have equally many.
  const names = ["stsz", "stsc", "stco", "co64"];
  const [lengths, runs, narrow, wide] = await Promise.all(names.map(table));
  const starts = [], sizes = [];
  for (let chunk = 0, run = 0; chunk < (narrow ?? wide).getUint32(4); chunk++) {
    if (run + 1 < runs.getUint32(4) && runs.getUint32(20 + 12 * run) === chunk + 1) run++;
    let at = narrow?.getUint32(8 + 4 * chunk) ?? Number(wide.getBigUint64(8 + 8 * chunk));
    for (let left = runs.getUint32(12 + 12 * run); left; left--, at += sizes.at(-1)) {
      starts.push(at);
      sizes.push(lengths.getUint32(4) || lengths.getUint32(12 + 4 * sizes.length));
      if (at + sizes.at(-1) > file.size) throw CUT_SHORT;
    }
  }
  const edits = await box("edts/elst"); // the first says where the sound starts
  if (edits?.getUint32(4) > 1 || (await boxesAt(file, "moov", "mvex")).length) return null;
  const skip = edits ? edits.getUint32(edits.getUint8(0) ? 20 : 12) : 0;
  return { rate: AAC_RATES[rateCode], samples: 1024, starts, sizes, skip, trim: 0, header };
}

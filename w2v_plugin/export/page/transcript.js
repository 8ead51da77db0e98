// Turns each frame's best symbol into timed words and subtitles, as search/greedy.py,
// decode/word_times.py and decode/transcript.py do.

const PATTERNS = Object.fromEntries(
  Object.entries(SETTINGS.patterns).map(([name, source]) => [name, new RegExp(source, "gu")]),
);
const has = (text, pattern) => text.search(pattern) >= 0;

/** Returns what each spoken symbol adds to the text. A run of byte pieces counts as one symbol. */
function spokenTexts(path) {
  const spans = [];
  for (const { value, start, stop } of runsOf(path)) {
    const adds = SETTINGS.symbols[value], last = spans.at(-1);
    if (typeof adds === "string") spans.push({ text: adds, start, stop });
    else if (adds === null) continue;
    else if (last?.bytes) Object.assign(last, { stop }).bytes.push(adds);
    else spans.push({ bytes: [adds], start, stop });
  }
  const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
  for (const span of spans.filter((span) => span.bytes)) {
    try {
      span.text = decoder.decode(Uint8Array.from(span.bytes)).replaceAll("\u2581", " ");
    } catch {
      span.text = "\ufffd".repeat(span.bytes.length);
    }
  }
  return spans;
}

/** Returns the words that a path spells, with their frames and their symbols as `parts`. */
function pathWords(path) {
  const words = [[]];
  for (const { text, start, stop } of spokenTexts(path)) {
    text.split(PATTERNS.space).forEach((part, n) => {
      if (n) words.push([]);
      if (part) words.at(-1).push({ text: part, start, stop });
    });
  }
  return words.filter((parts) => parts.length).map((parts) => {
    const text = parts.map((part) => part.text).join("");
    return { text, start: parts[0].start, stop: parts.at(-1).stop, parts };
  });
}

/** Grows words of pieces into the blanks around them, as CTC writes a piece in one frame. */
function spokenTimes(words, frames) {
  if (!SETTINGS.pieces) return words;
  const { before, after, held } = SETTINGS.pieces;
  const more = (piece, forALetter) =>
    Math.floor(Math.max([...piece.text].length - held, 0) * (forALetter / SETTINGS.steps));
  const sounds = words.map((word) => {
    const parts = word.parts.filter((part) => part.text.replace(PATTERNS.unspokenMark, ""));
    return parts.length ? parts : [word];
  });
  let start, stop = 0;
  const inside = (frame) => Math.min(Math.max(frame, start), stop);
  return words.map(({ text, parts }, n) => {
    const first = sounds[n][0], last = sounds[n].at(-1), limit = sounds[n + 1]?.[0].start ?? frames;
    start = Math.max(first.start - more(first, before), Math.min(stop, first.start));
    stop = Math.max(Math.min(last.stop + more(last, after), limit), last.stop);
    parts = parts.map((x) => ({ text: x.text, start: inside(x.start), stop: inside(x.stop) }));
    return { text, start, stop, parts };
  });
}

/** Returns each cue's start and end in seconds, and its one or two lines. */
function cuesOf(path, samples) {
  const { hop, sampleRate, cues: { pause, longest, linger } } = SETTINGS;
  const seconds = (frame) => Math.min(frame * hop, samples) / sampleRate;
  const timed = ({ text, start, stop, parts = [] }) =>
    ({ text, start: seconds(start), end: seconds(stop), parts: parts.map(timed) });
  const groups = [];
  for (const piece of spokenTimes(pathWords(path), path.length).map(timed).flatMap(piecesOf)) {
    const cue = groups.at(-1);
    const fits = cue && piece.start - cue.at(-1).end < pause && piece.end - cue[0].start <= longest;
    if (fits && linesOf([...cue, piece]).length <= 2) cue.push(piece);
    else groups.push([piece]);
  }
  return groups.map((cue, n) => {
    const end = Math.min(cue.at(-1).end + linger, groups[n + 1]?.[0].start ?? samples / sampleRate);
    return { start: cue[0].start, end, lines: linesOf(cue) };
  });
}

/** Returns the word whole, or its letters if it is an unspaced run that no cue can hold. */
function piecesOf(word) {
  const { width, longest, pause } = SETTINGS.cues, { text, start, end, parts } = word;
  const fits = widthOf(text) <= width && end - start <= longest;
  const flows = parts.slice(1).every((part, n) => part.start - parts[n].end < pause);
  if (!has(text, PATTERNS.unspaced) || (fits && flows)) return [{ ...word, before: " " }];
  const pieces = [];
  for (const part of parts) {
    const last = pieces.at(-1), isAscii = (letter) => letter < "\x80";
    const isInside = last && isAscii(last.text.at(-1)) && isAscii(part.text[0]);
    if (isInside || (last && /^[\p{M}\p{P}]/u.test(part.text))) {
      Object.assign(last, { text: last.text + part.text, end: part.end });
    } else {
      pieces.push({ ...part, before: last ? "" : " " });
    }
  }
  return pieces;
}

function linesOf(pieces) {
  const lines = [];
  for (const { before, text } of pieces) {
    const fits = lines.length && widthOf(lines.at(-1) + before + text) <= SETTINGS.cues.width;
    lines.push(fits ? lines.pop() + before + text : text);
  }
  return lines;
}

function widthOf(text) {
  return [...text].length + (text.match(PATTERNS.wide)?.length ?? 0);
}

/** Returns an .srt file. SubRip has no escapes, so markup becomes its full-width twin. */
function subrip(cues) {
  const twin = (mark) => String.fromCharCode(mark.charCodeAt(0) + 0xfee0);
  const text = (cue) => printable(cue).replace(/[<>{}\\]|&(?=#?[\p{L}\p{N}_]+;)/gu, twin);
  return cues.map((cue, n) => `${n + 1}\n${timing(cue, ",")}\n${text(cue)}\n\n`).join("");
}

function webvtt(cues) {
  const escapes = { "&": "&amp;", "<": "&lt;", ">": "&gt;" };
  const text = (cue) => printable(cue).replace(/[&<>]/g, (mark) => escapes[mark]);
  return "WEBVTT\n\n" + cues.map((cue) => `${timing(cue, ".")}\n${text(cue)}\n\n`).join("");
}

/** Returns a cue's text, with control characters written as escapes. */
function printable({ lines }) {
  const escape = (control) => "\\x" + control.charCodeAt(0).toString(16).padStart(2, "0");
  return lines.map((line) => line.replace(/\p{Cc}/gu, escape)).join("\n");
}

function timing({ start, end }, point) {
  const timestamp = (seconds) => {
    const exact = seconds * 1000; // Python rounds a half to the even number
    const total = exact % 1 === 0.5 ? 2 * Math.round(exact / 2) : Math.round(exact);
    const digits = (value, count = 2) => String(Math.floor(value)).padStart(count, "0");
    const clock = [total / 3600000, (total / 60000) % 60, (total / 1000) % 60];
    return clock.map((value) => digits(value)).join(":") + point + digits(total % 1000, 3);
  };
  return `${timestamp(start)} --> ${timestamp(end)}`;
}

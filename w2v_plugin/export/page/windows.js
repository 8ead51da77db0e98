// Cuts a long recording into windows and finds their seams, as decode/windows.py does. That file
// gives the reasons.

function framesIn(samples) {
  return Math.max(Math.floor((samples - SETTINGS.receptiveField) / SETTINGS.hop) + 1, 0);
}

/** Yields the audio whole if it can be, else its windows, each with its first frame's place. */
async function* cut(blocks) {
  const { hop, steps, receptiveField, windows } = SETTINGS;
  const inFrames = (count) => Math.floor(count / steps);
  const [size, overlap] = [windows.size, windows.overlap].map(inFrames);
  let held = new Float32Array(), limit = inFrames(windows.longestWhole), start = 0, shared = 0;
  const first = (frames) => held.subarray(0, frames * hop + Math.max(receptiveField - hop, 0));
  for (;;) {
    while (framesIn(held.length) <= limit) {
      const { done, value } = await blocks.next();
      if (done) break;
      held = concatenate(held, value);
    }
    const isTooLong = framesIn(held.length) > limit;
    if (isTooLong) limit = size;
    const audio = isTooLong ? first(size) : held;
    const edge = inFrames(silenceEdge(audio, Math.floor(hop / steps), shared * steps));
    yield { audio: edge ? first(edge) : audio, start };
    if (!edge && !isTooLong) return;
    const step = edge || size - overlap;
    [held, start, shared] = [held.subarray(step * hop), start + step, edge ? 0 : overlap];
  }
}

/** Returns the first step, from `earliest` on, at which to part a long silence off, or else 0. */
function silenceEdge(audio, hop, earliest) {
  const { longSilence, margin, span, quiet } = SETTINGS.windows;
  const count = Math.floor(audio.length / hop), half = span >> 1;
  if (count < longSilence) return 0;
  const padded = new Float64Array(count + 2 * half);
  for (let n = 0; n < count; n++) {
    const step = audio.subarray(n * hop, (n + 1) * hop), level = mean(step);
    padded[n + half] = mean(step.map((sample) => (sample - level) ** 2));
  }
  const power = Array.from({ length: count }, (_, n) => padded.slice(n, n + span).sort()[half]);
  const threshold = quiet * Math.max(...power);
  for (const { value, start, stop } of runsOf(power.map((x) => x < threshold))) {
    if (!value || stop - start < longSilence) continue;
    if (start) return Math.max(start + margin, earliest);
    return stop < count ? stop - margin : 0;
  }
  return 0;
}

function isMuted(audio) {
  return Math.abs(audio[0]) <= 1 && audio.every((sample) => sample === audio[0]);
}

/** Returns the frame of the overlap at which the later window takes over. */
function seam(left, right) {
  if (!left.length) return 0;
  const half = SETTINGS.windows.agreement >> 1, quarter = left.length >> 2;
  const same = left.map((symbol, n) => symbol === right[n]);
  const agreement = (n) => same.slice(Math.max(n - half, 0), n + half + 1).filter(Boolean).length;
  const nearness = (n) => -Math.abs(n - (left.length >> 1));
  let candidates = [...left.keys()].slice(quarter, left.length - quarter);
  for (const merit of [inStep(left, right), agreement, nearness]) {
    const best = Math.max(...candidates.map(merit));
    candidates = candidates.filter((n) => merit(n) === best);
  }
  return candidates[0];
}

/** Returns a function of a frame: 1 if the right path goes on there from where the left got to. */
function inStep(left, right) {
  const [ours, theirs] = [runsOf(left), runsOf(right)];
  const partners = matches(...[ours, theirs].map((runs) => runs.map((run) => run.value)));
  return (frame) => {
    const last = ours.filter((run) => run.start < frame).length - 1;
    const following = theirs.filter((run) => run.start <= frame).length - 1;
    return Number([0, 1].includes(following - partners[last]) || following === partners[last + 1]);
  };
}

/** Returns where in `b` each item of `a` stays after the fewest edits. Ties go as in RapidFuzz. */
function matches(a, b) {
  const partners = [];
  let first = 0, i = a.length, j = b.length;
  for (; first < Math.min(i, j) && a[first] === b[first]; first++) partners[first] = first;
  while (first < Math.min(i, j) && a[i - 1] === b[j - 1]) partners[--i] = --j;
  const edits = Array.from({ length: i + 1 }, () => []);
  for (let x = first; x <= i; x++) {
    for (let y = first; y <= j; y++) {
      edits[x][y] = x === first || y === first ? x + y - 2 * first : Math.min(
        edits[x - 1][y] + 1, edits[x][y - 1] + 1, edits[x - 1][y - 1] + (a[x - 1] !== b[y - 1]),
      );
    }
  }
  while (i > first && j > first) {
    if (edits[i][j] > edits[i - 1][j]) i--;
    else if (edits[i][j - 1] < edits[i - 1][j - 1]) j--;
    else if (a[--i] === b[--j]) partners[i] = j;
  }
  return partners;
}

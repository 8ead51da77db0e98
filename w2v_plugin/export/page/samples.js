// Mixes a recording down and resamples it, block by block, as audio/samples.py does.

/** Yields the channels' mean, with a channel of inverted polarity turned over. */
async function* mixDown({ rate, length, read }) {
  const size = SETTINGS.mix.seconds * rate, count = Math.max(Math.floor(length / size), 1);
  const judged = async (n) => {
    const channels = await read(n * size, n === count - 1 ? length : (n + 1) * size);
    return { channels, found: polarity(channels) };
  };
  let current = await judged(0), signs = current.channels.map(() => 1);
  for (let n = 1; current; n++) {
    const { channels, found } = current;
    current = n < count ? await judged(n) : null;
    signs = signs.map((sign, c) => found[c] || (current?.found[c] < 0 ? -1 : sign));
    const total = channels[0];
    for (let c = 1; c < channels.length; c++) {
      for (let i = 0; i < total.length; i++) total[i] += signs[c] * channels[c][i];
    }
    if (!Number.isFinite(mean(total))) {
      throw new Error("The file has samples that are not numbers. Export it again.");
    }
    yield total.map((sample) => sample / channels.length);
  }
}

/** Returns for each channel -1 if it opposes those before it, 1 if it agrees, and else 0. */
function polarity(channels) {
  const { compared, inverted, upright } = SETTINGS.mix;
  const step = 1 + Math.floor(channels[0].length / compared);
  const count = Math.ceil(channels[0].length / step);
  const [total, ...others] = channels.map((channel) => {
    const picked = new Float64Array(count).map((_, n) => channel[n * step]);
    const level = mean(picked);
    return picked.map((sample) => sample - level);
  });
  const signs = [0];
  for (const channel of others) {
    const energy = (sign) => mean(total.map((x, n) => (x / signs.length + sign * channel[n]) ** 2));
    const [apart, together] = [energy(-1), energy(1)];
    const sign = apart > inverted * together ? -1 : Number(apart < upright * together);
    channel.forEach((sample, n) => (total[n] += (sign || 1) * sample));
    signs.push(sign);
  }
  return signs;
}

function mean(values) {
  let sum = 0;
  for (let n = 0; n < values.length; n++) sum += values[n];
  return sum / values.length;
}

// A sinc under a Kaiser window, fitted to the impulse response of soxr at its default quality. The
// cutoff is a share of half the lower rate, and the reach is in samples of that rate, each way.
const CUTOFF = 0.95687183, REACH = 97.25, BETA = 13.04;

/** Yields the blocks at another rate. `length` is that of them all. */
async function* resample(blocks, length, from, to) {
  if (from === to) return yield* blocks;
  const scale = Math.min(to / from, 1), reach = Math.ceil(REACH / scale), filters = new Map();
  const filterAt = (phase) => {
    if (!filters.has(phase)) {
      const tap = (_, n) => scale * lowPass((n - reach - phase / to) * scale);
      filters.set(phase, new Float32Array(2 * reach + 1).map(tap));
    }
    return filters.get(phase);
  };
  const owed = Math.floor((length * to + Math.floor(from / 2)) / from);
  let held = new Float32Array(reach), dropped = 0, taken = 0, given = 0;
  for await (const block of blocks) {
    taken += block.length;
    held = concatenate(held, block, new Float32Array(taken === length ? reach : 0));
    const stop = taken === length ? owed : Math.ceil(((taken - reach) * to) / from);
    yield new Float32Array(stop - given).map((_, n) => {
      const time = (given + n) * from;
      return dot(filterAt(time % to), held, Math.floor(time / to) - dropped);
    });
    const needed = Math.floor((stop * from) / to);
    [held, dropped, given] = [held.subarray(needed - dropped), needed, stop];
  }
}

function lowPass(time) {
  if (Math.abs(time) >= REACH) return 0;
  const sinc = time ? Math.sin(Math.PI * CUTOFF * time) / (Math.PI * time) : CUTOFF;
  return (sinc * bessel(BETA * Math.sqrt(1 - (time / REACH) ** 2))) / bessel(BETA);
}

/** Returns the modified Bessel function of the first kind and order 0. */
function bessel(x) {
  let sum = 1;
  for (let k = 1, term = 1; term > 1e-12 * sum; k++) sum += term *= (x * x) / (4 * k * k);
  return sum;
}

function dot(filter, samples, start) {
  let sum = 0;
  for (let n = 0; n < filter.length; n++) sum += filter[n] * samples[start + n];
  return sum;
}

function concatenate(...arrays) {
  const whole = new Float32Array(arrays.reduce((sum, array) => sum + array.length, 0));
  arrays.reduce((start, array) => (whole.set(array, start), start + array.length), 0);
  return whole;
}

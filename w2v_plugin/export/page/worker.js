// Runs the model, away from the page's thread. It asks the page for all that it needs.

const MOST_THREADS = 8;
const inbox = inboxOf(self);

async function ask(question) {
  postMessage(question);
  return (await inbox.read()).value;
}

/** Puts a file together from its parts. */
async function loadFile(name) {
  const { size, parts } = SETTINGS.files[name], bytes = new Uint8Array(size);
  let filled = 0;
  for (const part of parts) {
    const piece = await ask({ part });
    bytes.set(piece, filled);
    filled += piece.length;
    release(piece);
  }
  return bytes;
}

/** Gives an array's memory back at once, where the browser can. */
function release(array) {
  array.buffer.transfer?.(0);
}

async function loadModel() {
  const script = async (name) =>
    URL.createObjectURL(new Blob([await loadFile(name)], { type: "text/javascript" }));
  importScripts(await script("ort.wasm.min.js"));
  Object.assign(ort.env.wasm, {
    wasmPaths: { mjs: await script("ort-wasm-simd-threaded.mjs") },
    wasmBinary: await loadFile("ort-wasm-simd-threaded.wasm"),
    numThreads: crossOriginIsolated ? Math.min(navigator.hardwareConcurrency, MOST_THREADS) : 1,
  });
  const weights = { path: "model.onnx.data", data: await loadFile("model.onnx.data") };
  const options = { externalData: [weights], logSeverityLevel: 3 };
  const session = await ort.InferenceSession.create(await loadFile("model.onnx"), options);
  release(weights.data); // the session has its own copy
  return session;
}

/** Returns the likeliest symbol of each frame. */
async function bestSymbols(session, audio) {
  const input = new ort.Tensor("float32", audio, [1, audio.length]);
  const { logits } = await session.run({ audio: input }).catch((error) => {
    throw new Error(`The model failed, perhaps for lack of memory (${error.message ?? error}).`);
  });
  const { data, dims: [, frames, symbols] } = logits;
  return Array.from({ length: frames }, (_, frame) => {
    const row = data.subarray(frame * symbols, (frame + 1) * symbols);
    const best = row.indexOf(row.reduce((a, b) => Math.max(a, b)));
    if (best < 0) throw new Error("The model's output is not a number. Is the file far too loud?");
    return best;
  });
}

/** Tells the page each window's symbols, and the frame from which they replace those before. */
async function transcribe(session, { rate, length }) {
  const { sampleRate, hop, blank, bar } = SETTINGS;
  const mono = mixDown({ rate, length, read: (start, stop) => ask({ read: [start, stop] }) });
  let before = { start: 0, best: [] };
  for await (const { audio, start } of cut(resample(mono, length, rate, sampleRate))) {
    const frames = framesIn(audio.length);
    const isSilent = !frames || isMuted(audio);
    const best = isSilent ? Array(frames).fill(blank) : await bestSymbols(session, audio);
    const overlap = before.best.slice(start - before.start);
    if (start && !overlap.length && bar !== null && best[0] === blank) best[0] = bar;
    const from = seam(overlap, best.slice(0, overlap.length));
    const samples = start * hop + audio.length;
    postMessage({ frame: start + from, best: best.slice(from), samples });
    before = { start, best };
  }
}

async function serve() {
  const session = await loadModel();
  for (;;) await transcribe(session, await ask({ done: true }));
}

serve().catch((error) => postMessage({ error: String(error.message ?? error) }));

// What the user sees: the model's progress, the ways to add a recording, and a card for each.

const element = (id) => document.getElementById(id);
const STOPPED = new Error("Stopped.");
const waiting = [];
let recognizer, current, recorder;

/** Tells a screen reader. The progress itself changes too often to be read out. */
function announce(text) {
  element("announcer").textContent = text;
}

function inWords(seconds) {
  if (seconds < 100) return `${Math.max(Math.round(seconds), 1)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Returns the recognizer, and loads it again if it was stopped. */
function loadedRecognizer() {
  if (recognizer && !recognizer.isStopped) return recognizer;
  const [status, bar, problem] = ["model-status", "model-progress", "model-problem"].map(element);
  const show = (text, share) => {
    status.textContent = text;
    Object.assign(bar, { hidden: share === undefined, value: share ?? 0 });
  };
  problem.textContent = "";
  show("Loading the model…", 0);
  recognizer = new Recognizer((share) => {
    const percent = Math.floor(100 * share);
    show(share < 1 ? `Loading the model: ${percent}%` : "Starting the model…", share);
  });
  recognizer.ready.then(
    () => {
      show("The model is ready.");
      announce(status.textContent);
    },
    (error) => {
      show("");
      const lacksMemory = /memory|alloc/i.test(error.message);
      const advice = lacksMemory ? " Close other tabs, or use a device with more memory." : "";
      problem.textContent = `The model could not be loaded. ${error.message}${advice}`;
    },
  );
  return recognizer;
}

/** One recording on the page. */
class Card {
  // In a mere clone, Chromium does not find the direction of right-to-left text.
  #root = document.importNode(element("card").content.firstElementChild, true);
  #part = (name) => this.#root.querySelector(`.${name}`);
  #path = [];
  #samples = 0;

  constructor(file) {
    this.file = file;
    this.#part("name").textContent = file.name;
    this.#root.setAttribute("aria-label", file.name);
    this.#part("stop").onclick = () => this.#stop();
    element("cards").append(this.#root);
    this.#show("waiting", "Waiting…");
  }

  get #isOver() {
    return !["waiting", "working"].includes(this.#root.dataset.state);
  }

  #show(state, status) {
    this.#root.dataset.state = state;
    this.#part("status").textContent = status;
  }

  #stop() {
    if (this.worker) this.worker.stop(STOPPED);
    else this.#finish("stopped", STOPPED.message);
  }

  async run() {
    try {
      if (this.#isOver) return;
      const loaded = loadedRecognizer();
      await loaded.ready;
      if (this.#isOver) return;
      this.#show("working", "Reading the file…");
      const recording = await openRecording(this.file);
      if (this.#isOver) return;
      const [seconds, began] = [recording.length / recording.rate, performance.now()];
      const spent = () => (performance.now() - began) / 1000;
      this.#show("working", `Transcribing ${inWords(seconds)} of audio…`);
      this.worker = loaded;
      await loaded.transcribe(recording, (path, samples) => {
        [this.#path, this.#samples] = [path, samples];
        const share = Math.min(samples / SETTINGS.sampleRate / seconds, 1) || 1;
        const left = inWords((spent() * (1 - share)) / share);
        this.#show("working", `${Math.floor(100 * share)}% done, about ${left} left`);
        this.#part("progress").value = share;
        this.#showText(pathWords(path).map((word) => word.text).join(" "));
      });
      const took = `${inWords(seconds)} of audio, transcribed in ${inWords(spent())}.`;
      this.#finish("done", this.#part("text").textContent ? took : "No speech was found.");
    } catch (error) {
      if (!this.#isOver) this.#finish(error === STOPPED ? "stopped" : "failed", error.message);
    }
  }

  /** Follows the text's end as it grows, unless the user has scrolled away from there. */
  #showText(text) {
    const box = this.#part("text");
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    box.textContent = text;
    if (follows) box.scrollTop = box.scrollHeight;
  }

  #finish(state, status) {
    const text = this.#part("text").textContent, hadFocus = this.#part("stop").matches(":focus");
    const done = inWords(this.#samples / SETTINGS.sampleRate);
    if (state !== "done" && text) status += ` The text is that of the first ${done}.`;
    this.#show(state, status);
    announce(`${this.file.name}: ${status}`);
    for (const name of ["stop", "progress"]) this.#part(name).hidden = true;
    if (hadFocus) this.#part("status").focus();
    if (state === "done" || text) this.#offer(text, cuesOf(this.#path, this.#samples));
    this.#path = null;
  }

  /** Shows the player, and the ways to take the result along. */
  #offer(text, cues) {
    const stem = this.file.name.replace(/(.)\.[^.]*$/s, "$1");
    const files = { txt: `${text}\n`, srt: subrip(cues), vtt: webvtt(cues) };
    for (const [suffix, content] of Object.entries(files)) {
      const type = `text/${suffix === "vtt" ? "vtt" : "plain"};charset=utf-8`;
      const href = URL.createObjectURL(new File([content], `${stem}.${suffix}`, { type }));
      Object.assign(this.#part(suffix), { href, download: `${stem}.${suffix}` });
    }
    this.#part("copy").onclick = (event) => this.#copy(text, event.target);
    const player = Object.assign(this.#part("player"), { src: URL.createObjectURL(this.file) });
    const track = player.addTextTrack("captions");
    for (const cue of cues) track.addCue(new VTTCue(cue.start, cue.end, cue.lines.join("\n")));
    track.oncuechange = () => {
      this.#part("caption").textContent = Array.from(track.activeCues).at(-1)?.text ?? "";
    };
    player.onplay = () => (this.#part("caption").hidden = false);
    this.#part("result").hidden = false;
    this.#part("actions").hidden = !text;
    this.#part("text").scrollTop = 0;
  }

  async #copy(text, button) {
    let outcome = "Copied";
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      getSelection().selectAllChildren(this.#part("text")); // plain HTTP has no `clipboard`
      if (!document.execCommand("copy")) outcome = "Selected: now copy it";
    }
    announce((button.textContent = outcome));
    setTimeout(() => (button.textContent = "Copy text"), 2000);
  }
}

/** Gives each file a card, and transcribes one after the other. */
async function add(files) {
  waiting.push(...Array.from(files, (file) => new Card(file)));
  if (current) return;
  const awake = navigator.wakeLock?.request().catch(() => null); // a sleeping phone stops
  while ((current = waiting.shift())) await current.run();
  (await awake)?.release();
}

const MICROPHONE_PROBLEMS = {
  NotAllowedError: "The microphone was refused. Allow it in the browser's settings for this page.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};

/** Records until the button is pressed again, and adds the recording. */
async function record() {
  const button = element("record"), label = button.textContent;
  if (!navigator.mediaDevices) {
    throw new Error("Browsers give the microphone only to a page on HTTPS or on this device.");
  }
  const audio = { echoCancellation: false, noiseSuppression: false }; // both distort speech
  const stream = await navigator.mediaDevices.getUserMedia({ audio });
  const began = new Date();
  const tick = () => {
    const seconds = Math.floor((new Date() - began) / 1000);
    const clock = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
    button.textContent = `Stop recording ${clock}`;
  };
  const timer = setInterval(tick, 250);
  try {
    recorder = new MediaRecorder(stream, { audioBitsPerSecond: 128000 });
    recorder.start();
    tick();
    button.classList.add("recording");
    button.ariaLabel = "Stop recording";
    announce("Recording.");
    const { data } = await new Promise((resolve) => (recorder.ondataavailable = resolve));
    const name = `Recording ${began.toTimeString().slice(0, 8).replaceAll(":", "-")}`;
    const suffix = /\/(\w+)/.exec(data.type)?.[1] ?? "webm";
    add([new File([data], `${name}.${suffix}`, { type: data.type })]);
  } finally {
    clearInterval(timer);
    for (const track of stream.getTracks()) track.stop();
    Object.assign(button, { textContent: label, ariaLabel: null }).classList.remove("recording");
  }
}

element("record").onclick = async () => {
  if (recorder) return recorder.stop?.();
  recorder = {}; // while the browser asks for permission
  element("microphone-problem").textContent = "";
  await record().catch((error) => {
    element("microphone-problem").textContent = MICROPHONE_PROBLEMS[error.name] ?? error.message;
  });
  recorder = null;
};
element("choose").onclick = () => element("files").click();
element("files").onchange = ({ target }) => {
  add(target.files);
  target.value = ""; // so that the same file can be chosen again
};
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    element("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") add(event.dataTransfer.files);
  });
}
addEventListener("beforeunload", (event) => {
  if (current || recorder) event.preventDefault();
});
loadedRecognizer();

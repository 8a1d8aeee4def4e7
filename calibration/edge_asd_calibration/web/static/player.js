import { createElement } from "./dom.js";

/** Return a spectrogram with its audio player. A click seeks, and playing pauses all other players. */
export function createPlayer(title, subtitle, excerpt, { bands = [], frequency_ticks = [] } = {}) {
  const audio = createElement("audio", { controls: "", src: excerpt.audio_uri, "aria-label": title });
  const playhead = createElement("b");
  const spectrogram = createElement("div", { class: "spectrogram" },
    createElement("img", { src: excerpt.spectrogram_uri, alt: `Spectrogram: ${title}` }),
    bands.map((band) => createElement("i", { title: `Changed: ${band.label}`, style: `bottom: ${band.bottom_percent}%; top: ${100 - band.top_percent}%` })),
    frequency_ticks.map(([label, percent]) => createElement("span", { style: `bottom: ${percent}%` }, `${label} kHz`)),
    playhead);
  function movePlayhead() {
    playhead.style.left = `${(100 * audio.currentTime) / excerpt.duration_s}%`;
    if (!audio.paused) requestAnimationFrame(movePlayhead);
  }
  audio.addEventListener("seeked", () => audio.paused && movePlayhead());
  audio.addEventListener("play", () => {
    for (const other of document.querySelectorAll("audio")) if (other !== audio) other.pause();
    movePlayhead();
  });
  spectrogram.addEventListener("click", (event) => {
    const { left, width } = spectrogram.getBoundingClientRect();
    audio.currentTime = (excerpt.duration_s * (event.clientX - left)) / width;
    audio.play();
  });
  const caption = createElement("figcaption", null, createElement("strong", null, title), " ", createElement("span", { class: "muted" }, subtitle));
  return createElement("figure", null, caption, spectrogram, audio);
}

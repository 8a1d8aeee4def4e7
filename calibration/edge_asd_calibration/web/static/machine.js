import { Chart, computeTicks, createArea, createLine } from "./chart.js";
import { createFacts, getElement, renderChildren } from "./dom.js";
import { formatChange, formatFrequency, formatNumber, joinParts } from "./format.js";
import { createStaleNotice, watchLiveAudio, watchMachine } from "./machine_header.js";
import { watchRecentEvents } from "./tables.js";
import "./trend.js";

const FREQUENCY_RANGE_HZ = [20, 8000];
// A healthy spectrum crosses the edge of its range at random, which must not show in colour.
const EXCESS_MARGIN_DB = 3;
const machineId = document.body.dataset.machine;
const spectrumChart = new Chart(getElement("spectrum-chart"), describeFrequency);
let spectrum = null;

function describeFrequency(fraction) {
  const [lowHz, highHz] = FREQUENCY_RANGE_HZ;
  const index = spectrum?.frequency_hz.findLastIndex((hz) => hz <= lowHz * (highHz / lowHz) ** fraction) ?? -1;
  if (index < 0) return "";
  const { frequency_hz, level_db, normal_low_db, normal_high_db } = spectrum;
  const normalRange = normal_low_db ? `\nNormal: ${normal_low_db[index]} to ${normal_high_db[index]} dBFS` : "";
  return `${formatFrequency(frequency_hz[index])}: ${level_db[index]} dBFS${normalRange}`;
}

function renderSpectrum(live) {
  spectrum = live.spectrum;
  const { frequency_hz = [], level_db = [], normal_low_db, normal_high_db, mode } = spectrum ?? {};
  renderChildren(getElement("spectrum-status"), live.stale ? createStaleNotice(live)
    : joinParts("Close microphone, last 10 s", mode && `Mode: ${mode}`, !normal_low_db && "No normal range yet"));
  const levels = spectrum ? [...level_db, ...(normal_low_db ?? []), ...(normal_high_db ?? [])] : [-100, -20];
  const range = [10 * Math.floor(Math.min(...levels) / 10), 10 * Math.floor(Math.max(...levels) / 10) + 10];
  const listTickFrequencies = (width) => (width > 500 ? [20, 50, 100, 200, 500, 1000, 2000, 4000, 8000] : [50, 200, 1000, 4000]);
  const getExcessLevel = (index) => (level_db[index] > normal_high_db[index] + EXCESS_MARGIN_DB ? level_db : normal_high_db)[index];
  spectrumChart.draw({
    x: { range: FREQUENCY_RANGE_HZ, transform: Math.log, getTicks: (width) => listTickFrequencies(width).map((hz) => [hz, formatFrequency(hz)]) },
    y: { range, getTicks: () => computeTicks(range, 7) },
    message: !spectrum && "No live audio",
    createMarks: (scaleX, scaleY) => spectrum && [
      normal_low_db && [
        createArea(frequency_hz.map((hz, index) => [hz, normal_low_db[index], normal_high_db[index]]), scaleX, scaleY),
        createArea(frequency_hz.map((hz, index) => [hz, normal_high_db[index], getExcessLevel(index)]), scaleX, scaleY, "excess"),
      ],
      createLine(frequency_hz.map((hz, index) => [hz, level_db[index]]), scaleX, scaleY),
    ],
  });
}

watchMachine(machineId, ({ score, condition }) => renderChildren(getElement("indicators"), createFacts({
  Score: formatNumber(score),
  "Level change": formatChange(condition?.level_db),
  "Crest factor": formatNumber(condition?.crest_factor, 1),
  Kurtosis: formatNumber(condition?.kurtosis, 1),
  "Run hours": formatNumber(condition?.run_hours, 1),
  Starts: formatNumber(condition?.starts, 0),
})));
watchLiveAudio(machineId, renderSpectrum);
watchRecentEvents(machineId);

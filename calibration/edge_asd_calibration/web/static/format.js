import { createElement } from "./dom.js";

export const DAY_S = 86400;
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const parseTime = (isoTime) => Date.parse(isoTime) / 1000;
export const formatIsoTime = (unixS) => new Date(unixS * 1000).toISOString();
/** Format Unix seconds or an ISO 8601 string in the browser's time zone. */
export const formatTime = (time) => TIME_FORMAT.format(1000 * (typeof time === "string" ? parseTime(time) : time));
export const createTime = (isoTime) => createElement("time", { datetime: isoTime }, formatTime(isoTime));
export const formatNumber = (value, digits = 2) => (value == null ? "–" : (+value.toFixed(digits)).toFixed(digits));
export const formatChange = (db) => (db == null ? "–" : `${db >= 0.05 ? "+" : ""}${formatNumber(db, 1)} dB`);
export const formatFrequency = (hz) => (hz < 1000 ? `${+hz.toPrecision(3)} Hz` : `${+(hz / 1000).toPrecision(3)} kHz`);
export const formatBand = (bandHz) => bandHz.map(formatFrequency).join(" – ");
export const formatLabel = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const joinParts = (...parts) => parts.filter(Boolean).join(" · ");

export function formatDuration(durationS) {
  const [unitS, unit] = [[DAY_S, "d"], [3600, "h"], [60, "min"]].find(([unitS]) => durationS >= 2 * unitS) ?? [1, "s"];
  return `${+(durationS / unitS).toFixed(unitS > 1 ? 1 : 0)} ${unit}`;
}

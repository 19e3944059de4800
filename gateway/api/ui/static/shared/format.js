// Numbers and names as people read them.

const NUMBER = new Intl.NumberFormat("en");
const ROUGH = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const RATE = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const whole = (value) => NUMBER.format(value);
export const rough = (value) => ROUGH.format(value);
export const rate = (value) => RATE.format(value);
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const facts = (...parts) => parts.filter(Boolean).join(" · ");
export const percent = (part, all) => `${Math.round((100 * part) / all)}%`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function bytes(size) {
  return size < 2 ** 30 ? `${Number((size / 2 ** 20).toFixed(size < 2 ** 24 ? 1 : 0))} MiB` : `${(size / 2 ** 30).toFixed(1)} GiB`;
}

/** Never further than 1% from the truth, above a tenth of a second. */
export function duration(seconds) {
  if (seconds < 0.9995) return `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
  if (seconds < 59.95) return `${Number(seconds.toPrecision(3))} s`;
  const [large, small, size] = seconds < 3599.5 ? ["min", "s", 1] : ["h", "min", 60];
  const units = Math.round(seconds / size);
  return `${Math.floor(units / 60)} ${large}${units % 60 ? ` ${units % 60} ${small}` : ""}`;
}

/** For a countdown, which would flicker with every digit. */
export function about(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

/** The time of day, with the date unless it is today's. */
export function moment(date) {
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

const ROLES = ["viewer", "operator", "engineer"];
const DEFAULT_TIMEOUT_MS = 30000;
const refreshCallbacks = [];

export const hasRole = (role) => ROLES.indexOf(document.body.dataset.role) >= ROLES.indexOf(role);
export const getMachinePath = (id) => `/machines/${encodeURIComponent(id)}`;
export const getEventPath = (id) => `/events/${encodeURIComponent(id)}`;
const omitEmpty = (values) => Object.entries(values).filter(([, value]) => value != null && value !== "");

export function buildUrl(path, query = {}) {
  const search = new URLSearchParams(omitEmpty(query)).toString();
  return search ? `${path}?${search}` : path;
}

/** Return the JSON response of `/api` + `path`. Throws an Error whose message is meant for the user. */
export async function requestJson(path, { query, method = "GET", body = {}, timeoutMs = DEFAULT_TIMEOUT_MS } = {}) {
  const options = { method, cache: "no-store", signal: AbortSignal.timeout(timeoutMs) };
  if (method !== "GET") {
    options.headers = { "Content-Type": "application/json", "X-CSRF-Token": document.body.dataset.csrfToken };
    options.body = JSON.stringify(Object.fromEntries(omitEmpty(body)));
  }
  let response, result;
  try {
    response = await fetch(buildUrl(`/api${path}`, query), options);
    result = response.status === 204 ? null : await response.json();
  } catch {
    throw new Error(response?.status >= 400 ? `The console returned HTTP ${response.status}.` : "The console does not respond.");
  }
  if (response.status === 401) location.assign(buildUrl("/login", { next: location.pathname + location.search }));
  if (!response.ok) throw new Error(result.detail);
  return result;
}

/**
 * Call `load` every `intervalMs`, and pass its result to `render` or its error to `renderError`.
 * Returns a function that polls immediately, and discards the response of any earlier request.
 */
export function startPolling({ load, render, renderError, intervalMs, pollsWhenHidden = false }) {
  let timer, latestRequestId = 0;
  async function refresh() {
    const requestId = ++latestRequestId;
    clearTimeout(timer);
    if (document.hidden && !pollsWhenHidden) return;
    try {
      const result = await load();
      if (requestId === latestRequestId) render(result);
    } catch (error) {
      if (requestId === latestRequestId) renderError(error);
    }
    if (requestId === latestRequestId) timer = setTimeout(refresh, intervalMs);
  }
  refreshCallbacks.push(refresh);
  refresh();
  return refresh;
}

export const refreshAll = () => refreshCallbacks.forEach((refresh) => refresh());
document.addEventListener("visibilitychange", refreshAll);

// The ledger, by key, model or user over time. The server gives a client only its own.

const HOUR_S = 3600;
const DAY_S = 24 * HOUR_S;
const MAX_ROWS = 500;
const SERIES_COLOURS = ["blue", "amber", "green", "purple", "red"];

const dayOf = (time) => time - (time % DAY_S);
const monthsBefore = (date, months) => Date.UTC(date.getUTCFullYear(), date.getUTCMonth() - months) / 1000;
// Each gives a bucket's width, the start and perhaps the end.
const PERIODS = {
  "Last 24 hours": (now) => ["1h", now - 23 * HOUR_S],
  Today: (now) => ["1h", dayOf(now)],
  Yesterday: (now) => ["1h", dayOf(now) - DAY_S, dayOf(now)],
  "Last 7 days": (now) => ["1d", now - 6 * DAY_S],
  "Last 30 days": (now) => ["1d", now - 29 * DAY_S],
  "Last 12 months": (now) => ["1mo", monthsBefore(new Date(now * 1000), 11)],
};
const BUCKETS = {
  "1h": { unit: "hour", label: { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" } },
  "1d": { unit: "day", label: { day: "numeric", month: "short" } },
  "1mo": { unit: "month", label: { month: "short", year: "numeric" } },
};
const MEASURES = {
  Tokens: (result) => result.input_tokens + result.output_tokens,
  Input: (result) => result.input_tokens,
  Cached: (result) => result.input_cached_tokens,
  Output: (result) => result.output_tokens,
  Requests: (result) => result.num_model_requests,
  Errors: (result) => result.errors,
  "Audio seconds": (result) => result.seconds,
  "GPU seconds": (result) => result.gpu_seconds,
  Cost: (result) => result.cost,
};

const usageFields = byId("usage-form").elements;
let usageLoad = new AbortController();

const money = (amount) =>
  amount.toLocaleString(
    "en",
    amount && amount < 0.1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 },
  );
const formatOf = (measure) => (measure === "Cost" ? money : whole);

function usageQuery() {
  const [bucket_width, start_time, end_time] = PERIODS[usageFields.period.value](Math.floor(Date.now() / 1000));
  const filters = { api_key_ids: usageFields.api_key_ids.value.trim(), models: usageFields.models.value.trim() };
  return Object.fromEntries(
    Object.entries({ bucket_width, start_time, end_time, ...filters }).filter(([, value]) => value),
  );
}

// For each group, its totals by measure and the charted measure's value in each bucket. The largest is first.
function groupsOf(buckets, by, charted) {
  const groups = new Map();
  buckets.forEach(({ results }, place) => {
    for (const result of results) {
      const id = result[by] ?? "";
      if (!groups.has(id)) groups.set(id, { id, name: id || "(not given)", totals: {}, values: buckets.map(() => 0) });
      const { totals, values } = groups.get(id);
      for (const [measure, of] of Object.entries(MEASURES)) totals[measure] = (totals[measure] ?? 0) + of(result);
      values[place] += MEASURES[charted](result);
    }
  });
  return [...groups.values()].sort((a, b) => b.totals[charted] - a.totals[charted]);
}

function showUsage(buckets, { unit, label }) {
  const [charted, by] = [usageFields.measure.value, usageFields.by.selectedOptions[0]];
  const format = formatOf(charted);
  const groups = groupsOf(buckets, by.value, charted);
  const labels = buckets.map((bucket) =>
    new Date(bucket.start_time * 1000).toLocaleString("en-GB", { ...label, timeZone: "UTC" }),
  );
  const series = groups
    .slice(0, SERIES_COLOURS.length)
    .map((group, place) => ({ ...group, colour: SERIES_COLOURS[place] }));
  const rest = groups.slice(series.length);
  if (rest.length) {
    const values = labels.map((_, place) => sum(rest.map((group) => group.values[place])));
    series.push({ name: counted(rest.length, "other"), colour: "muted", values });
  }
  const numbers = labels.map((when, place) => [when, when, ...series.map((each) => format(each.values[place]))]);
  const details = byId("usage-chart").querySelector("details");
  show(
    byId("usage-chart"),
    element("h2", "", `${charted} each ${unit}, in UTC`),
    element(
      "div",
      "figures legend",
      element("span", "", element("b", "", format(sum(groups.map((group) => group.totals[charted])))), " in all"),
      series.map(({ name, colour }) => element("span", "", element("i", `swatch ${colour}`), name)),
    ),
    stackedBars(labels, series, format),
    element(
      "details",
      details?.open ? { open: true } : "",
      element("summary", "", "As a table"),
      element(
        "div",
        { class: "scroll", tabindex: 0 },
        table([capital(unit), ...series.map(({ name }) => `#${name}`)], numbers),
      ),
    ),
  );
  const measures = Object.keys(MEASURES);
  const rows = groups
    .slice(0, MAX_ROWS)
    .map(({ id, name, totals }) => [`:${id}`, name, ...measures.map((each) => formatOf(each)(totals[each]))]);
  show(
    byId("usage-totals"),
    table([by.text, ...measures.map((each) => `#${each}`)], rows, "Nothing was used in this period."),
    groups.length > MAX_ROWS &&
      element("p", "muted", `These are the largest ${MAX_ROWS} of ${whole(groups.length)}. The CSV has all.`),
  );
  if (by.value === "api_key_id" && !usageFields.api_key_ids.value)
    suggest(
      "key-names",
      groups.map((group) => group.id),
    );
}

const suggest = (id, names) =>
  show(
    byId(id),
    names.map((value) => element("option", { value })),
  );

function clearUsage() {
  for (const id of ["usage-chart", "usage-totals"]) show(byId(id));
}

function loadUsage() {
  usageLoad.abort();
  const { signal } = (usageLoad = new AbortController());
  suggest(
    "model-names",
    visit.cards.map((card) => card.id),
  );
  return reporting("usage-error", async () => {
    const query = { ...usageQuery(), group_by: usageFields.by.value, limit: 31 };
    const buckets = [];
    try {
      for (let page = "0"; page;) {
        const reply = await read(`v1/organization/usage?${new URLSearchParams({ ...query, page })}`, { signal });
        buckets.push(...reply.data);
        page = reply.next_page;
      }
    } catch (error) {
      if (!signal.aborted) clearUsage(); // or the last answer would pass for this one
      throw error;
    }
    showUsage(buckets, BUCKETS[query.bucket_width]);
  });
}

// A plain link could not carry the key.
async function downloadUsage() {
  const response = await call(`v1/organization/usage.csv?${new URLSearchParams(usageQuery())}`);
  const href = URL.createObjectURL(await response.blob().catch(unreachable));
  element("a", { href, download: "usage.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function forgetUsage() {
  byId("usage-form").reset();
  clearUsage();
  for (const id of ["key-names", "model-names", "usage-error"]) show(byId(id));
}

usageFields.period.append(...Object.keys(PERIODS).map((name) => new Option(name)));
usageFields.measure.append(...Object.keys(MEASURES).map((name) => new Option(name)));
on("usage-form", "change", loadUsage);
on("usage-form", "submit", (event) => (event.preventDefault(), loadUsage()));
on("download", "click", () => reporting("usage-error", downloadUsage));

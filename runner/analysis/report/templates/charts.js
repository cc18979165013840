// Draws each chart when it comes into view, in the page's colours, and works the legends.

async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const bytes = new Uint8Array(packed.length);
  for (let n = 0; n < packed.length; n++) bytes[n] = packed.charCodeAt(n);
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const textContent = await new Response(unpacked).text();
  document.head.append(Object.assign(document.createElement("script"), { textContent }));
}

const charts = [...document.querySelectorAll(".chart")];
const visible = new Set();
const stale = new Set(charts);

function themed(layout) {
  const colour = name => getComputedStyle(document.body).getPropertyValue(`--${name}`);
  const axis = { automargin: true, zeroline: false, gridcolor: colour("faint"), linecolor: colour("rule") };
  // On a touch screen, a drag has to scroll the page.
  const touch = matchMedia("(pointer: coarse)").matches ? { dragmode: false } : {};
  return {
    // These margins suffice for most labels. Where they do not, plotly draws the chart a second time.
    margin: { l: 62, r: 26, t: 12, b: layout.xaxis.title ? 56 : 28 },
    font: { family: "system-ui, sans-serif", size: 12, color: colour("text") },
    hoverlabel: { bgcolor: colour("shade"), bordercolor: colour("rule"), font: { color: colour("text") }, align: "left" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "closest",
    hoverdistance: 40,
    barmode: "overlay",
    ...layout,
    ...touch,
    xaxis: { ...axis, showgrid: false, showline: true, nticks: 7, ...layout.xaxis },
    yaxis: { ...axis, nticks: 7, ...layout.yaxis },
  };
}

// An axis leaves out a curve that ran away. With curves switched off, it fits the rest, or such a curve alone.
function refit(axis, traces) {
  const [low, high] = axis.range.map(end => (axis.type === "log" ? 10 ** end : end));
  const leaving = traces.filter(trace => trace.y.some(y => y < low || y > high)).length;
  if (leaving === 0) delete axis.range;
  if (leaving > 0 && leaving === traces.length) {
    delete axis.range;
    delete axis.tickvals;
    if (traces.every(trace => trace.y.every(y => y > 0))) axis.type = "log";
  }
}

function draw(chart) {
  stale.delete(chart);
  const { data, layout } = JSON.parse(chart.closest("figure").querySelector("script").textContent);
  const buttons = chart.closest(".panel")?.querySelectorAll("[aria-pressed=false]") ?? [];
  const off = new Set([...buttons].map(button => button.value));
  const traces = data.filter(trace => !off.has(trace.legendgroup));
  traces.forEach((trace, n) => (trace.uid = `n${n}`));
  if (off.size && chart.closest("#curves")) refit(layout.yaxis, traces);
  const size = { width: chart.clientWidth, height: chart.clientHeight };
  Plotly.newPlot(chart, traces, { ...themed(layout), ...size }, { displayModeBar: false, showTips: false });
  chart.on("plotly_hover", ({ points }) => lift(chart, trace => trace === points[0].data));
  chart.on("plotly_unhover", () => lift(chart));
  chart.on("plotly_selected", selection => {
    const kept = new Set(selection?.points.map(point => point.data));
    classify(chart, "left-out", trace => kept.size > 0 && !kept.has(trace) && trace.mode !== "text");
  });
  chart.on("plotly_deselect", () => classify(chart, "left-out", () => false));
}

// A class is set at once, where plotly would draw hundreds of lines again.
function classify(chart, name, test) {
  for (const trace of chart.data ?? []) chart.querySelector(`.trace${trace.uid}`)?.classList.toggle(name, test(trace));
}

function lift(chart, test = () => false) {
  classify(chart, "lifted", test);
}

// One chart at a time, so that the page answers in between.
let timer;
function drawNext() {
  clearTimeout(timer);
  const chart = charts.find(chart => visible.has(chart) && stale.has(chart));
  if (!chart) return;
  timer = setTimeout(drawNext);
  draw(chart);
}

function redraw(some) {
  for (const chart of some) stale.add(chart);
  drawNext();
}

function connect(panel) {
  const own = [...panel.querySelectorAll(".chart")];
  const switches = panel.querySelectorAll("[aria-pressed]");
  for (const button of switches) {
    button.onclick = () => {
      button.ariaPressed = button.ariaPressed === "false";
      redraw(own);
    };
    button.onpointerenter = button.onfocus = () => own.forEach(chart => lift(chart, t => t.legendgroup === button.value));
    button.onpointerleave = button.onblur = () => own.forEach(chart => lift(chart));
  }
  for (const button of panel.querySelectorAll("[data-show]")) {
    button.onclick = () => {
      for (const each of switches) each.ariaPressed = button.dataset.show === "all";
      redraw(own);
    };
  }
}

await loadPlotly();
const sight = new IntersectionObserver(entries => {
  for (const { target, isIntersecting } of entries) isIntersecting ? visible.add(target) : visible.delete(target);
  drawNext();
}, { rootMargin: "0px 0px 150px" });
const sizes = new ResizeObserver(entries => {
  redraw(entries.map(entry => entry.target).filter(chart => chart.layout && chart.layout.width !== chart.clientWidth));
});
for (const chart of charts) {
  sight.observe(chart);
  sizes.observe(chart);
}
document.querySelectorAll(".panel").forEach(connect);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw(charts));
addEventListener("beforeprint", () => charts.filter(chart => stale.has(chart) && chart.checkVisibility()).forEach(draw));

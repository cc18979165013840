// MLflow applies a link's saved view once and stores none of it, so a reload or Back loses the columns.
// This runs before MLflow's own code, and makes the view the browser's own, as "Override saved view" does.
(() => {
  const SHARE_KEY = "viewStateShareKey";
  const IN_ADDRESS = ["searchFilter", "orderByKey", "orderByAsc"];

  // A link to a run would otherwise open MLflow's pages for language-model traces, beside its assistant.
  const preferences = {
    "mlflow.workflowType_v1": "machine_learning",
    "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": true,
    "runs_page.page_size_v0": 500,
  };
  for (const [key, value] of Object.entries(preferences)) {
    if (localStorage.getItem(key) === null) localStorage.setItem(key, JSON.stringify(value));
  }

  // The request is synchronous, because MLflow reads what is stored as soon as this script ends.
  function get(path, query) {
    const request = new XMLHttpRequest();
    request.open("GET", `ajax-api/2.0/mlflow/${path}?${new URLSearchParams(query)}`, false);
    request.send();
    return JSON.parse(request.responseText);
  }

  // The view that the address names, if the browser does not show it yet.
  function findView() {
    let [path, query] = location.hash.split("?");
    query = new URLSearchParams(query);
    const key = query.get(SHARE_KEY) ?? query.get("view");
    if (!key) return null;
    const tag = `mlflow.sharedViewState.${key}`;
    const inPath = path.match(/^#\/experiments\/([^/]+)/);
    const ids = inPath ? [inPath[1]] : JSON.parse(query.get("experiments") ?? "[]");
    const experiments = ids.length
      ? [get("experiments/get", { experiment_id: ids[0] }).experiment]
      : get("experiments/search", { filter: `tags.\`${tag}\` LIKE '%'`, max_results: 1000 }).experiments;
    const saved = experiments?.[0]?.tags?.find((each) => each.key === tag);
    const state = saved && JSON.parse(saved.value).state;
    if (!state?.startsWith("{")) return null; // The user saved it in the UI, which compresses it.
    if (!ids.length) {
      ids.push(...experiments.map((each) => each.experiment_id));
      path = ids.length > 1 ? "#/compare-experiments/s" : `#/experiments/${ids[0]}/runs`;
      if (ids.length > 1) query.set("experiments", JSON.stringify(ids));
    }
    const scope = JSON.stringify(ids.sort());
    const isShown = !query.has(SHARE_KEY) && localStorage.getItem(`runner.view.${scope}`) === state;
    return isShown ? null : { path, query, key, scope, state };
  }

  function keep({ path, query, key, scope, state }) {
    localStorage.setItem(`MLflowLocalStorage-1.1-ExperimentPage-${scope}-ReactComponentState`, state);
    localStorage.setItem(`runner.view.${scope}`, state);
    query.delete(SHARE_KEY);
    query.set("view", key);
    for (const name of IN_ADDRESS) if (!query.has(name)) query.set(name, JSON.parse(state)[name]);
    history.replaceState(history.state, "", `${path}?${query}`);
  }

  // Back, or a link pasted into an open tab, does not load the page again.
  addEventListener("popstate", (event) => {
    if (findView()) {
      event.stopImmediatePropagation();
      location.reload();
    }
  });
  const view = findView();
  if (view) keep(view);
})();

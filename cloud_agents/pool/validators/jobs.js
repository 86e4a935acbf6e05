function (doc, old, user) {
  function refuse(reason) { throw({forbidden: reason}); }
  function mine(agent) { return typeof agent === "string" && agent.indexOf(user.name + ".") === 0; }
  function same(a, b) {
    if (a === null || b === null || typeof a !== "object" || typeof b !== "object") { return a === b; }
    return Object.keys(a).concat(Object.keys(b)).every(function (key) { return same(a[key], b[key]); });
  }
  function changesOnly(fields) {
    Object.keys(doc).concat(Object.keys(old)).forEach(function (key) {
      var free = key === "_rev" || key === "_revisions" || fields.indexOf(key) !== -1;
      if (!free && !same(doc[key], old[key])) { refuse("an agent may not change " + key); }
    });
  }

  if (user.roles.indexOf("_admin") !== -1) { return; }
  if (!user.name || !old || !old.job_type) { refuse("an agent only claims and finishes jobs"); }
  if (!mine(doc.agent)) { refuse("an agent works only under its own login"); }
  if (JSON.stringify(doc).length > 65536) { refuse("the job is too large"); }
  var ends = doc.status === "completed" || doc.status === "failed";
  if (old.status === "pending" && ends && old.offered_to === doc.agent) {
    changesOnly(["status", "agent", "started_at", "result", "finished_at"]);
  } else if (old.status === "pending" && doc.status === "running") {
    if (old.offered_to && old.offered_to !== doc.agent) { refuse("the job is offered to another"); }
    changesOnly(["status", "agent", "started_at"]);
  } else if (old.status === "running" && ends) {
    changesOnly(["status", "result", "finished_at"]);
  } else {
    refuse("a job cannot go from " + old.status + " to " + doc.status);
  }
}

function (doc, old, user) {
  function refuse(reason) { throw({forbidden: reason}); }
  if (user.roles.indexOf("_admin") !== -1) { return; }
  if (!user.name || doc._id.indexOf(user.name + ".") !== 0) {
    refuse("an agent writes only heartbeats whose id begins with its login");
  }
  if (doc._deleted || doc._attachments) { refuse("a heartbeat is neither deleted nor attached to"); }
  if (JSON.stringify(doc).length > 65536) { refuse("the heartbeat is too large"); }
}

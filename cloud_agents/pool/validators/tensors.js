function (doc, old, user) {
  function refuse(reason) { throw({forbidden: reason}); }
  if (user.roles.indexOf("_admin") !== -1) { return; }
  if (!user.name || doc._id.indexOf(user.name + ".") !== 0) {
    refuse("an agent writes only chunks whose id begins with its login");
  }
  if (old || doc._deleted) { refuse("a chunk never changes"); }
}

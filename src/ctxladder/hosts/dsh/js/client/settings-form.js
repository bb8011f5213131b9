// The state of the settings form, in dsh's form model.

/**
 * Wraps dsh's settings `scope`, to tell a conflict from other failures. After a conflict, dsh's
 * form model would send the revision at which editing began, and fail, until the page is closed.
 */
function trackConflicts(scope) {
  let conflict // `{ baseRevision, currentRevision }`
  return {
    hasConflict: false,
    getSnapshot: () => scope.getSnapshot(),
    subscribe: (listener) => scope.subscribe(listener),
    async mutate(operations, baseRevision) {
      const revision = conflict && conflict.baseRevision === baseRevision ? conflict.currentRevision : baseRevision
      this.hasConflict = false
      const isSaved = await scope.mutate(operations, revision)
      const currentRevision = scope.getSnapshot().revision
      this.hasConflict = !isSaved && currentRevision !== revision
      if (this.hasConflict) conflict = { baseRevision, currentRevision }
      return isSaved
    },
  }
}

/** Returns dsh's form model, and a store of the state that `SettingsPage` renders. */
function createSettingsForm(scope) {
  const fieldNames = Object.keys(FIELDS)
  const trackedScope = trackConflicts(scope)
  const form = new ui.SettingsFormModel(trackedScope, fieldNames.map(createFieldSpec))
  const getFieldStates = () => Object.fromEntries(fieldNames.map((name) => [name, form.field(name)]))
  const store = form.bind(() => ({ ...form.shell(), ...getFieldStates(), hasConflict: trackedScope.hasConflict }))
  return { form, store }
}

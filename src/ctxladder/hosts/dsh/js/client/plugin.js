// The plugin's entry point in the browser. It registers the tab, the meter and the settings page.
const SLOT_ORDER = 60

function registerComponents(ctx) {
  ctx.effect(() => ctx.locale.register(NAME, WORDS))
  ctx.effect(() => {
    const style = Object.assign(document.createElement('style'), { textContent: STYLE })
    document.head.appendChild(style)
    return () => style.remove()
  })
  const t = ctx.locale.bind(NAME)
  const registerInSlot = (name, options, component) =>
    ctx.slots.inject(name, () => ctx.slots.register({ name, locale: NAME, ...options }, component))
  registerInSlot('conversation.view', { id: NAME, order: SLOT_ORDER, label: () => t('tab') }, LadderTab)
  registerInSlot('conversation.composer.dock', { id: NAME, order: SLOT_ORDER }, Meter)

  ctx.inject(['configForms'], (scope) => catchAndLogErrors(() => {
    const { form, store } = createSettingsForm(scope.configForms.get(NAME))
    scope.effect(() => () => form.dispose())
    const inject = () => ({ hooks: { form: store }, ...form.actions() }) // becomes SettingsPage's props
    scope.effect(() => registerInSlot('settings.section', { id: NAME, order: SLOT_ORDER, label: () => t('title'), inject }, SettingsPage))
    scope.effect(() => registerInSlot('plugins.bundle.config', { key: NAME, inject }, SettingsPage))
  }))
}

/** An exception during a plugin's registration would crash dsh's whole UI. */
function catchAndLogErrors(callback) {
  try {
    callback()
  } catch (error) {
    console.error(`${NAME}:`, error)
  }
}

const plugin = { inject: ['slots', 'locale'], apply: (ctx) => catchAndLogErrors(() => registerComponents(ctx)) }

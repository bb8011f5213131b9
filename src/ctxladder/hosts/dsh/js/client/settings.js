// The page Settings → Context Ladder.
const FIELDS_BY_MODE = {
  ladder: ['newestFraction'],
  absolute: ['contextLimit'],
  ratio: ['contextRatioPercent'],
  economy: ['prices', 'cacheLifetimeSeconds'],
}
const ADVANCED_FIELDS_BY_GROUP = {
  ladderGroup: ['auto', 'window', 'tierCount', 'minTierTokens', 'minCompactionTokens'],
  summaryGroup: ['modelSummaries', 'summaryInstructions', 'maxSummaryTokens', 'summarizationProvider', 'summarizationModel', 'summaryWaitSeconds'],
  archiveGroup: ['archiveRecall', 'autoRecall', 'searchOtherSessions', 'archiveDirectory', 'archiveRetentionDays', 'archiveMaxBytes', 'recallMaxBytes'],
}
const FORM_LABEL_KEYS = ['save', 'saving', 'saveFailed', 'readOnly', 'unavailable']
const STATUS_POLL_INTERVAL_MS = 3000

/** Returns the form's unsaved values, without those that do not parse. */
function getStagedValues(formState) {
  const values = {}
  for (const [name, field] of Object.entries(FIELDS)) {
    const parsed = createFieldSpec(name).parse(formState[name].text)
    if (parsed) values[name] = parsed.value ?? field.default
  }
  return values
}

/** Shows how the unsaved settings would divide the context window, and why. */
function BudgetPreview({ t, preview }) {
  if (!preview?.parts) return null
  const title = preview.window ? t('windowAllocation', { model: preview.model, window: formatCount(preview.window) }) : t('limitAllocation')
  const explanation = [preview.reason, !preview.knowsPrompt && t('promptNotCounted')].filter(Boolean).join(' ')
  return div('field preview',
    div('label', title),
    preview.parts.length > 0 && h(StackedBar, { parts: preview.parts }),
    [explanation, preview.prices, ...preview.remarks].filter(Boolean).map((text) => h('p', { key: text, className: 'ctxl-muted' }, text)),
    preview.warnings.map((text) => h(Alert, { key: text }, text)))
}

/**
 * Returns the selected mode's fields. An invalid value blocks saving, so its field is shown in every
 * mode, and stays until the mode changes: it must not disappear while the user corrects it.
 */
function useModeFieldNames(mode, isFieldInvalid) {
  const shownRef = useRef()
  if (shownRef.current?.mode !== mode) shownRef.current = { mode, names: new Set(FIELDS_BY_MODE[mode]) }
  const allNames = Object.values(FIELDS_BY_MODE).flat()
  allNames.filter(isFieldInvalid).forEach((name) => shownRef.current.names.add(name))
  return allNames.filter((name) => shownRef.current.names.has(name))
}

/** dsh supplies the props, from the form model that plugin.js registers. */
function SettingsPage({ t, useForm, edit, resetField, save, discard }) {
  const formState = useForm((snapshot) => snapshot)
  const staged = getStagedValues(formState)
  const statusQuery = useQuery(t, 'status', null, { pollIntervalMs: STATUS_POLL_INTERVAL_MS })
  // A constant cache key keeps the previous preview visible while the user types.
  const { data: preview } = useQuery(t, 'preview', { staged }, { cacheKey: 'preview', dependency: statusQuery.data?.model })
  const stagedJsonRef = useRef()
  stagedJsonRef.current = JSON.stringify(staged)
  useEffect(() => {
    if (!formState.saving) refetchQueries()
  }, [formState.saving])

  /** `preview` may be for an earlier keystroke. Without Python, the user can still save. */
  async function checkAndSave() {
    const { refusal } = await fetchRoute(t, 'preview', { staged }).catch(() => ({}))
    if (refusal) refetchQueries()
    else if (stagedJsonRef.current === JSON.stringify(staged)) save()
  }

  // `refusal` is the outcome of the checks that only Python can do.
  const refusal = preview?.refusal
  const isFieldInvalid = (name) => formState[name].invalid || name === refusal?.setting
  const ratioInTokens = preview?.mode === 'ratio' && preview.limit && t('ratioInTokens', {
    percent: preview.percent, window: formatCount(preview.window), limit: formatCount(preview.limit),
  })
  const renderFields = (names) => names.map((name) => h(SettingField, {
    key: name, t, name, formState, edit, resetField,
    isInvalid: isFieldInvalid(name),
    invalidReason: name === refusal?.setting && refusal.reason,
    hintSuffix: name === 'contextRatioPercent' && ratioInTokens,
  }))
  const modeFieldNames = useModeFieldNames(formState.mode.text, isFieldInvalid)
  const hasInvalidAdvancedField = Object.values(ADVANCED_FIELDS_BY_GROUP).flat().some(isFieldInvalid)
  const labels = Object.fromEntries(FORM_LABEL_KEYS.map((key) => [key, t(key)]))
  if (formState.hasConflict) labels.saveFailed = t('saveConflict')
  const state = { ...formState, invalid: formState.invalid || Boolean(refusal) }

  return div(formState.dirty ? 'page settings dirty' : 'page settings',
    statusQuery.data && h(EnforcementAlert, { t, state: statusQuery.data }),
    h(ui.SettingsForm, { state, labels, onSave: checkAndSave, onDiscard: discard },
      renderFields(['enabled', 'mode', ...modeFieldNames]),
      formState.dirty && refusal?.reason && !refusal.setting && h(Alert, { tone: 'error' }, t('saveRefused', { cause: refusal.reason })),
      staged.enabled && h(BudgetPreview, { t, preview }),
      renderFields(['retainTokens', 'maxRounds']),
      h('details', { className: 'ctxl-advanced' },
        h('summary', null, t('advanced'), hasInvalidAdvancedField && span('invalid', t('hasInvalidValue'))),
        Object.entries(ADVANCED_FIELDS_BY_GROUP).map(([group, names]) =>
          h('fieldset', { key: group }, h('legend', null, t(group)), renderFields(names))))),
    h(StatusSection, { t, query: statusQuery }))
}

// The form control for each kind of setting, and the parsing of its text.

/** Returns the power of ten that "%" means in the setting `name`, or NaN if it is not a share. */
function getPercentExponent(name) {
  if (name.endsWith('Percent')) return 0
  return name.endsWith('Fraction') ? -2 : NaN
}

/** Accepts "15,000", "200k", "1.5m", "60%", "1/3" and full-width digits. Returns NaN for other text. */
function parseNumber(name, text) {
  const isInteger = FIELDS[name].kind === 'integer'
  const thousandsSeparators = /[, ](?=\d{3}(\D|$))/g
  const normalizedText = text.normalize('NFKC').toLowerCase().replace(thousandsSeparators, '')
  const [, numerator, denominator] = /^(\d+) ?[/⁄] ?(\d+)$/.exec(normalizedText) ?? []
  if (numerator) return isInteger ? NaN : numerator / denominator
  const [, digits = '', suffix] = /^(\d*\.?\d+) ?([km%]?)$/.exec(normalizedText) ?? []
  if (isInteger && !suffix && digits.includes('.')) return NaN // "20.000" is 20 or 20,000, by locale
  const exponent = { k: 3, m: 6, '%': getPercentExponent(name) }[suffix] ?? 0
  return Number(`${digits}e${exponent}`)
}

/** Writes a number that has no short decimal form, such as the default 1/3, as a fraction. */
function formatNumber(value) {
  const decimal = Number(value.toFixed(6))
  if (decimal === value) return String(value)
  for (let denominator = 3; denominator <= 100; denominator++) {
    const numerator = Math.round(value * denominator)
    if (numerator / denominator === value) return `${numerator}/${denominator}`
  }
  return String(decimal)
}

/** Returns undefined if `text` is not a valid value of the field. */
function parseValue(name, text) {
  const { kind, choices, min = -Infinity, above = -Infinity, max = Infinity } = FIELDS[name]
  if (kind === 'boolean') return text === 'true'
  if (kind === 'text') return text
  if (kind === 'choice') return choices.includes(text) ? text : undefined
  const number = parseNumber(name, text)
  const isInRange = number >= min && number > above && number <= max
  return isInRange && (kind === 'number' || Number.isSafeInteger(number)) ? number : undefined
}

/** Describes the setting `name` to dsh's form model. An empty field resets it to its default. */
function createFieldSpec(name) {
  const field = FIELDS[name]
  return {
    field: name,
    format: (value = field.default) => (field.kind === 'number' ? formatNumber(value) : String(value)),
    parse(text) {
      if (!text.trim()) return { kind: 'clear' }
      const value = parseValue(name, text.trim())
      return value === undefined ? undefined : { kind: 'set', value }
    },
  }
}

function describeValidValues(t, name, text) {
  const { kind, min, above, max } = FIELDS[name]
  if (name === 'contextLimit' && /[%％]/.test(text)) return t('percentAsLimit')
  if (kind === 'text') return t(`${name}Format`)
  const key = `${kind}${above === undefined ? 'From' : 'Above'}${max === undefined ? '' : 'To'}` // such as integerFromTo
  return t(key, { min: formatCount(min), above, max: max >= 1 ? formatCount(max) : max })
}

function SettingField({ t, name, formState, edit, resetField, isInvalid, invalidReason, hintSuffix }) {
  const { kind, choices } = FIELDS[name]
  const { text, overridden } = formState[name]
  const id = `${NAME}-${name}`
  const label = t(`${name}Label`)
  const disabled = !formState.writable
  const onEdit = (value) => edit(name, String(value))
  const onReset = () => resetField(name)
  if (kind !== 'boolean' && kind !== 'choice') {
    return h(ui.SettingsValueField, {
      id, label, text, overridden, disabled, onEdit, onReset,
      numeric: kind === 'integer',
      hint: [t(`${name}Help`), hintSuffix].filter(Boolean).join(' '),
      invalid: isInvalid,
      invalidLabel: invalidReason || describeValidValues(t, name, text),
      overriddenLabel: t('overridden'),
      resetLabel: t('reset'),
    })
  }
  const overrideBadge = overridden && span('badge',
    h(ui.Tag, { tone: 'neutral' }, t('overridden')),
    h('button', { type: 'button', className: 'ctxl-reset', disabled, onClick: onReset }, t('reset')))
  if (kind === 'boolean') {
    return div('field row',
      div('grow', div('label', label), p('muted', t(`${name}Help`))),
      overrideBadge,
      h(ui.Switch, { label, disabled, checked: text === 'true', onChange: onEdit }))
  }
  const options = choices.map((value) => ({ value, label: t(`${name}_${value}`) }))
  return div('field',
    div('row', div('label grow', label), overrideBadge),
    h(ui.SegmentedControl, { id, label, disabled, options, value: text, onChange: onEdit }),
    h('p', { className: 'ctxl-muted', id: `${id}-${text}-panel` }, t(`${name}Help_${text}`)))
}

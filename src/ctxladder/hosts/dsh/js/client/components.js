// Components that the tab and the settings page share.
function Section({ title, aside, children }) {
  return h('section', { className: 'ctxl-section', 'aria-label': title }, div('heading', h('h3', null, title), aside), children)
}

/** `tone` is "warning", "error" or "success". */
function Alert({ tone = 'warning', children }) {
  return h('p', { className: `ctxl-alert ctxl-${tone}`, role: tone === 'error' ? 'alert' : 'status' }, children)
}

/** Renders a `useQuery` result: its error, a loading indicator, or `children(data)`. */
function QueryResult({ t, query: { data, error }, children }) {
  if (error) return h(Alert, { tone: 'error' }, error.message)
  if (data) return children(data)
  return h('p', { className: 'ctxl-muted ctxl-loading', role: 'status' }, h(ui.StateDot, { state: 'ongoing' }), t('loading'))
}

/** The alert at the top of a page, if no limit is enforced. `state` is a status, a meter or an overview. */
function EnforcementAlert({ t, state }) {
  if (state.enabled === false) return h(Alert, null, t('pluginOff'))
  const failure = state.trouble ?? describeEnforcementFailure(t, state)
  if (failure) return h(Alert, { tone: 'error' }, failure)
  return state.auto === false && h(Alert, null, t('autoOff'))
}

function describeEnforcementFailure(t, { noRoom, failure }) {
  return noRoom ? t('noRoom', { cause: noRoom }) : failure
}

function StatCard({ label, value, caption }) {
  return div('stat-card', span('muted', label), span('value', value), caption && span('muted', caption))
}

/** Scrollable preformatted text, which can take keyboard focus. */
function TextBlock({ label, children, elementRef }) {
  return h('pre', { ref: elementRef, className: 'ctxl-text-block', tabIndex: 0, role: 'region', 'aria-label': label }, children)
}

function HighlightedText({ segments: [before, match, after], matchRef }) {
  return h(Fragment, null, before, match && h('mark', { ref: matchRef }, match), after)
}

/** Opens the message that `reference`, such as "#12", names. */
function MessageLink({ openMessage, reference, children = reference }) {
  return h('button', { type: 'button', className: 'ctxl-link', title: reference, onClick: () => openMessage(reference) }, children)
}

function ProblemList({ t, problems }) {
  return h('ul', { className: 'ctxl-list' }, problems.map(({ text, time }, index) =>
    h('li', { key: index }, span('grow', text), span('muted no-shrink', formatTime(t, time)))))
}

/** Sets `aria-disabled`, because the `disabled` attribute would remove the keyboard focus. */
function SmallButton({ disabled, onClick, ...props }) {
  return h(ui.Button, { variant: 'outline', size: 'sm', 'aria-disabled': disabled, onClick: disabled ? undefined : onClick, ...props })
}

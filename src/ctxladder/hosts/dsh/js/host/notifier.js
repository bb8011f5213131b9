// Localized messages for the user, and the list of recent problems.
import { generated } from './generated.js'

const MAX_PROBLEM_COUNT = 20
const SYSTEM_LOCALE = process.env.LC_ALL || process.env.LC_MESSAGES || process.env.LANG
  || Intl.DateTimeFormat().resolvedOptions().locale

/** An error whose text is the `[host]` message `key` of words/*.toml, with `values` for its placeholders. */
export class LocalizedError extends Error {
  constructor(key, values = {}) {
    super(key)
    Object.assign(this, { key, values })
  }
}

export class Notifier {
  problems = [] // newest first
  browserLanguage // from the latest HTTP request that named one

  constructor(ctx) {
    this.ctx = ctx
  }

  /** dsh's language setting, or else the browser's language, or else the system locale. */
  get language() {
    const loaderEntries = [...this.ctx.get('loader')?.entries() ?? []]
    const localeEntry = loaderEntries.find((entry) => entry.options.id === 'locale')
    const locale = localeEntry?.options.config?.preference ?? this.browserLanguage ?? SYSTEM_LOCALE
    return locale.startsWith('zh') ? 'zh' : 'en'
  }

  formatMessage(key, values = {}, language = this.language) {
    const formatValue = (value) => (value instanceof Error ? this.formatError(value, language) : value)
    return generated.words[language][key].replace(/\{(\w+)\}/g, (_, name) => formatValue(values[name]))
  }

  formatError(error, language = this.language) {
    return error instanceof LocalizedError ? this.formatMessage(error.key, error.values, language) : error.message
  }

  /**
   * Records `problem`: an error, or a notice from Python with its `text` in each language.
   *
   * A new problem is also printed to standard error. Under the SDK, standard output carries the
   * protocol and dsh's logger prints nothing.
   */
  reportProblem(problem, sessionId) {
    const text = problem.text
      ?? Object.fromEntries(Object.keys(generated.words).map((language) => [language, this.formatError(problem, language)]))
    const key = text.en.replace(/[\d,]+/g, '') // texts that differ only in numbers are duplicates
    const duplicateIndex = this.problems.findIndex((other) => other.key === key && other.sessionId === sessionId)
    if (duplicateIndex < 0) process.stderr.write(`ctxladder: ${text[this.language]}\n`)
    else this.problems.splice(duplicateIndex, 1)
    const entry = { key, text, sessionId, isCondition: problem.isCondition, time: Date.now() / 1000 }
    this.problems = [entry, ...this.problems].slice(0, MAX_PROBLEM_COUNT)
  }

  /** Records the `notices` of a session's step, and removes the conditions that no longer hold. */
  reportNotices(notices, sessionId) {
    for (const notice of notices) this.reportProblem(notice, sessionId)
    const isRepeated = (problem) => notices.some((notice) => notice.text === problem.text)
    this.removeProblems((problem) => problem.sessionId === sessionId && problem.isCondition && !isRepeated(problem))
  }

  removeProblems(predicate) {
    this.problems = this.problems.filter((problem) => !predicate(problem))
  }
}

/** Says what was skipped or cut short, where that is no reason to fail. */
export function warn(message: string): void {
  process.emitWarning(message, "SandboxdWarning");
}

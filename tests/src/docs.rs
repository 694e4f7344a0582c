//! The examples in the documentation.

use std::{fs, path::Path};

use taintsync_testbed::workspace_root;

use crate::harness::*;

/// The fenced blocks of a page that are in this language.
fn blocks(page: &Path, language: &str) -> Result<Vec<String>> {
    let text = fs::read_to_string(page)?;
    let fenced = text.split("```").skip(1).step_by(2);
    Ok(fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).map(Into::into).collect())
}

/// The first block of a page in `docs` that has this text.
pub(crate) fn example(page: &str, language: &str, text: &str) -> Result<String> {
    let mut blocks = blocks(&workspace_root().join("docs").join(page), language)?.into_iter();
    blocks.find(|block| block.contains(text)).with_context(|| format!("{page} has no example with {text:?}"))
}

#[tokio::test]
async fn every_manifest_is_valid() -> Result<()> {
    let mut pages = vec![workspace_root().join("README.md")];
    for entry in fs::read_dir(workspace_root().join("docs"))? {
        pages.push(entry?.path());
    }
    let mut total = 0;
    for page in pages.iter().filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        for block in blocks(page, "yaml")? {
            // Input with nothing to check is rejected, and other tools' examples should at least be read as YAML.
            let input = format!("{block}---\n{}", machine("extra", &[]));
            let output = run_command(taintsync(&["validate", "-f", "-", "-o", "json"]), input).await?;
            assert_eq!(output.code, 0, "{}:\n{block}{}{}", page.display(), output.stdout, output.stderr);
            // One with no apiVersion, or a wrong one, would pass by being skipped.
            let machines = block.lines().filter(|line| line.starts_with("kind: Machine")).count() as u64;
            let checked = output.stdout.parse::<Value>()?["checked"].as_u64().unwrap() - 1;
            assert!(checked >= machines, "{} has a manifest that was skipped:\n{block}", page.display());
            total += checked;
        }
    }
    assert!(total > 0, "no manifest was found");
    Ok(())
}

#[tokio::test]
async fn the_guides_configs_can_be_imported() -> Result<()> {
    for (page, text, propagation) in [
        ("talos.md", "nodeTaints:", "Always"),
        ("talos.md", "kind: HostnameConfig", "Always"),
        ("k3s.md", "node-name:", "OnInitialization"),
    ] {
        let printed =
            run_command(taintsync(&["import", "-f", "-"]), example(page, "yaml", text)?).await?.assert_success();
        let spec = serde_saphyr::from_str::<Value>(&printed)?["spec"].take();
        let expected = taint("team=ml:NoSchedule").with(json!({"propagation": propagation}));
        assert_eq!(spec, json!({"nodeName": "gpu-1", "taints": [expected]}), "{page}: {text}");
    }
    Ok(())
}

#[tokio::test]
async fn a_backup_can_be_planned_and_restored() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let declarations = [machine("a", &["own:NoSchedule"]), pool("p", &["gpu:NoSchedule"])];
    cluster.apply_all(declarations.iter().cloned().chain([pooled_node("a", "p", &[])])).await?;
    let command = example("backup.md", "sh", "kubectl get")?;
    let arguments: Vec<_> = command.split(' ').skip(1).take_while(|word| *word != ">").collect();
    let backup = cluster.run_kubectl(&arguments, "").await?.assert_success();
    for declaration in &declarations {
        cluster.delete(&path_of(declaration)).await?;
    }

    assert_contains(&cluster.run_taintsync(&["plan", "-f", "-"], &backup).await?.stdout, "gpu:NoSchedule");
    cluster.run_kubectl(&["create", "-f", "-"], &backup).await?.assert_success();
    let _controller = cluster.start_controller(&[]).await?;
    for declaration in &declarations {
        cluster.wait_for_reason(declaration, "Applied").await?;
    }
    assert_eq!(cluster.get_taints("a").await?.len(), 2);
    Ok(())
}
